package resource

import (
	"errors"
	"fmt"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/object"
)

var (
	// ErrNotFound means that there is no such object, or no such resource.
	ErrNotFound = errors.New("not found")
	// ErrAlreadyExists means that Create found the name taken.
	ErrAlreadyExists = errors.New("already exists")
	// ErrConflict is the class of *ConflictError and *ApplyConflictError.
	ErrConflict = object.ErrConflict
	// ErrAmbiguous means that a name fits several resources.
	ErrAmbiguous = errors.New("ambiguous")

	errForeignKey     = fault.Plain("the key does not fit the layout")
	errUnknownVersion = fault.Plain("its format version is unknown")
)

// ConflictError reports that an object is not at the revision that a write
// required. It is ErrConflict.
type ConflictError[T any] struct {
	Current Object[T] // its Value is zero if it cannot be decoded
}

func (e *ConflictError[T]) Error() string {
	return fmt.Sprintf("conflict: the object is at revision %d", e.Current.Revision)
}

// Unwrap returns ErrConflict.
func (e *ConflictError[T]) Unwrap() error { return ErrConflict }

// ApplyConflictError reports the fields that an Apply would take from other
// managers. It is ErrConflict.
type ApplyConflictError struct {
	Fields []OwnedField // cut off once their paths have 2 MiB
}

// OwnedField is a field and one of its managers.
type OwnedField struct {
	Path    string // such as ".spec.replicas"
	Manager string
}

func (e *ApplyConflictError) Error() string {
	const most = 10
	var fields []string
	for _, f := range e.Fields[:min(len(e.Fields), most)] {
		fields = append(fields, fmt.Sprintf("%.256q is owned by %.256q", f.Path, f.Manager))
	}
	if len(e.Fields) > most {
		fields = append(fields, fmt.Sprintf("and %d more", len(e.Fields)-most))
	}
	return "conflict: " + strings.Join(fields, ", ")
}

// Unwrap returns ErrConflict.
func (e *ApplyConflictError) Unwrap() error { return ErrConflict }

// DecodeError reports a stored object that cannot be read.
type DecodeError struct {
	Key string
	Err error // may quote the value, so Error does not repeat it
}

func (e *DecodeError) Error() string {
	if _, ok := errors.AsType[transformerError](e.Err); ok {
		return fmt.Sprintf("cannot decode %s: the transformer failed: %v", fault.Key(e.Key), object.Redact(errors.Unwrap(e.Err)))
	}
	return fmt.Sprintf("cannot decode %s: %v", fault.Key(e.Key), object.Redact(e.Err))
}

// Unwrap returns Err.
func (e *DecodeError) Unwrap() error { return e.Err }
