package object

import (
	"fmt"
	"maps"

	"github.com/modrev-kv/modrev/internal/fault"
)

// A type with a MarshalJSON of its own may store something other than what it reads,
// as one does that encrypts. A patch must not get past that by writing to the JSON.

// asTypeWrites returns after, with each change that lies within such a type replaced
// by what that type writes for it. It refuses a field that the type has and does not write.
func (t *Type[T]) asTypeWrites(before, after document) (document, error) {
	if !t.marshals {
		return after, nil
	}
	_, again, err := t.readBack(after)
	if err != nil {
		return nil, err
	}
	var kept rewriter
	result := kept.rewrite(t.shape, false, "", before, after, again).(document)
	if kept.refused != "" {
		return nil, notAField(kept.refused)
	}
	if !t.readsAlike(result, after) && !t.readsAlike(result, again) {
		return nil, fault.Invalid("the type does not write the result as it reads it; use Modify")
	}
	// The other fields that were not written are unknown ones, unless the type reads them.
	if dropped := (rewriter{dropUnwritten: true}); kept.unwritten != "" &&
		!t.readsAlike(result, dropped.rewrite(t.shape, false, "", before, after, again).(document)) {
		return nil, notAField(kept.unwritten)
	}
	return result, nil
}

// rewriter makes one pass over an object before and after a patch, and again, which
// is after as the type writes it.
type rewriter struct {
	dropUnwritten bool
	// The paths of a changed field that its type did not write, and of one that the type has too.
	unwritten, refused string
}

func (r *rewriter) rewrite(s *shape, inMarshaler bool, path string, before, after, again any) any {
	inMarshaler = inMarshaler || s.marshals()
	if equal(before, after) || s == nil && !inMarshaler {
		return after
	}
	switch after := after.(type) {
	case document:
		if written, ok := again.(document); ok || path == "" {
			was, _ := before.(document)
			return r.rewriteObject(s, inMarshaler, path, was, after, written)
		}
	case []any:
		if written, _ := again.([]any); len(written) == len(after) {
			if inMarshaler {
				written = inOrderOf(after, written)
			}
			was, _ := before.([]any)
			was = append(was[:len(was):len(was)], make([]any, len(after))...)
			result := make([]any, len(after))
			for i := range after {
				result[i] = r.rewrite(s.inside(""), inMarshaler, fmt.Sprintf("%s[%d]", path, i), was[i], after[i], written[i])
			}
			return result
		}
	}
	switch {
	case !isContainer(before) && s.readsAlike(before, after):
		return before
	case inMarshaler && !isZero(after):
		return again
	default:
		return after
	}
}

func (r *rewriter) rewriteObject(s *shape, inMarshaler bool, path string, before, after, again document) document {
	result, spelling := maps.Clone(after), s.spellings(again)
	for name, value := range after {
		written, isWritten := again[spelling(name)]
		switch {
		case isWritten:
			result[name] = r.rewrite(s.inside(name), inMarshaler, path+"."+name, before[name], value, written)
		case !inMarshaler || isZero(value) || equal(before[name], value):
		case r.dropUnwritten:
			delete(result, name)
		case s.marshals() && s.has(name) && s.inside(name) == nil:
			r.refused = path + "." + name
		default:
			r.unwritten = path + "." + name
		}
	}
	return result
}
