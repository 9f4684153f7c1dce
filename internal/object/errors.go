package object

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/modrev-kv/modrev/internal/fault"
)

// ErrConflict is resource.ErrConflict.
var ErrConflict = errors.New("conflict")

// OwnedField is resource.OwnedField.
type OwnedField struct{ Path, Manager string }

// Conflicts is the error of an Apply that would take these fields from their managers.
type Conflicts []OwnedField

func (Conflicts) Error() string { return "fields have other owners" }

// Redact keeps an error in the chain, and the values that it may quote out of the message.
func Redact(err error) error { return redacted{err} }

type redacted struct{ err error }

func (d redacted) Unwrap() error { return d.err }

func (d redacted) Error() string {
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

func tooLarge(format string, args ...any) error {
	return fmt.Errorf("%w: %w", fault.ErrTooLarge, fmt.Errorf(format, args...))
}
