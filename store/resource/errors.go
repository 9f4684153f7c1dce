package resource

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/store"
)

var (
	// ErrNotFound means that there is no such object, or no such resource.
	ErrNotFound = errors.New("not found")
	// ErrAlreadyExists means that Create found the name taken.
	ErrAlreadyExists = errors.New("already exists")
	// ErrConflict is the class of *ConflictError and *ApplyConflictError.
	ErrConflict = errors.New("conflict")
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
	return fmt.Sprintf("cannot decode %q: %v", e.Key, redacted{e.Err})
}

// Unwrap returns Err.
func (e *DecodeError) Unwrap() error { return e.Err }

// redacted keeps an error in the chain, and the values that it may quote out
// of the message.
type redacted struct{ err error }

func (d redacted) Unwrap() error { return d.err }

func (d redacted) Error() string {
	if e, ok := errors.AsType[transformerError](d.err); ok {
		return "the transformer failed: " + redacted{e.error}.Error()
	}
	if e, ok := errors.AsType[*json.SyntaxError](d.err); ok {
		return fmt.Sprintf("malformed JSON at byte %d", e.Offset)
	}
	if e, ok := errors.AsType[*json.UnmarshalTypeError](d.err); ok {
		return fmt.Sprintf("field %q is not of type %v", e.Field, e.Type)
	}
	if e, ok := errors.AsType[fault.Plain](d.err); ok {
		return e.Error()
	}
	return fmt.Sprintf("%T, whose text is left out since it may quote a value", d.err)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", store.ErrInvalid, fmt.Errorf(format, args...))
}

func tooLarge(format string, args ...any) error {
	return fmt.Errorf("%w: %w", store.ErrTooLarge, fmt.Errorf(format, args...))
}
