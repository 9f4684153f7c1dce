package object

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
)

// A patch works on the codec's bytes. Those of a codec that encrypts or wraps a
// value are not its fields, so a patch would store its own input beside them, in
// clear, and change nothing that the type can see. This file refuses that.

// views returns doc as the codec would store it again, and as encoding/json would.
// They are nil if the two agree, for the codec is then as good as JSON.
func (t *Type[T]) views(doc document) (again, plain document, err error) {
	if t.plainJSON() {
		return nil, nil, nil
	}
	value, again, err := t.readBack(doc)
	if err != nil {
		return nil, nil, err
	}
	data, _ := json.Marshal(value) // a type that JSON cannot hold has no such view
	if plain, _ = parseDocument("value", data); equal(again, plain) {
		return nil, nil, nil
	}
	return again, plain, nil
}

// readBack returns the value of doc, and what the codec would store for that.
func (t *Type[T]) readBack(doc any) (value T, again document, err error) {
	if !nestsWithin(doc, maxPointerDepth) {
		return value, nil, tooDeep("result")
	}
	data, err := format(doc)
	if err != nil {
		return value, nil, err
	}
	written, err := t.reencode(data)
	again, _ = written.(document)
	if _, isObject := doc.(document); err == nil && isObject && again == nil {
		err = fault.Invalid("the codec's output is not a JSON object")
	}
	value, _ = t.Decode(data) // reencode has said what is wrong
	return value, again, err
}

// checkCodecKeeps refuses a change that the codec would not store as it is.
func (t *Type[T]) checkCodecKeeps(before, after document) error {
	again, plain, err := t.views(after)
	if again == nil {
		return cmp.Or(err, t.checkMarshalerKeeps(before, after, after))
	}
	path, lost := lostChange(before, after, again)
	if !lost {
		path, lost = ignoredZero(t.shape, before, after, plain)
	}
	if lost {
		return notAField(path)
	}
	return nil
}

// checkRemovals refuses a merge patch's null for a field that the value still has.
func (t *Type[T]) checkRemovals(target, merged, changes document) error {
	again, plain, err := t.views(merged)
	if again == nil {
		return cmp.Or(err, t.checkMarshalerKeeps(target, merged, changes))
	}
	if path, kept := ignoredZero(t.shape, target, changes, plain); kept {
		return notAField(path)
	}
	return nil
}

// checkMarshalerKeeps refuses a change to a field that the type has, and that its
// own MarshalJSON does not write. Any other name is an undeclared field, and survives.
func (t *Type[T]) checkMarshalerKeeps(before, after, changes document) error {
	if t.shape == nil || t.shape.exact == nil || t.shape.marshaler == nil {
		return nil
	}
	value, again, err := t.readBack(after)
	if err != nil {
		return err
	}
	unwritten := fieldsByName(reflect.ValueOf(value))
	for name := range again {
		delete(unwritten, fold(name))
	}
	for name, change := range changes {
		was, existed := before[name]
		if field, found := unwritten[fold(name)]; found && (!existed || !equal(was, change)) && (!isZero(change) || !field.IsZero()) {
			return notAField(name)
		}
	}
	return nil
}

// fieldsByName returns the fields of a struct and of the structs directly in it, by
// their folded JSON names. The outermost of a name wins.
func fieldsByName(v reflect.Value) map[string]reflect.Value {
	fields := map[string]reflect.Value{}
	for queue := []reflect.Value{reflect.Indirect(v)}; len(queue) > 0; queue = queue[1:] {
		if queue[0].Kind() != reflect.Struct {
			continue
		}
		for f, value := range queue[0].Fields() {
			name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
			if name = fold(cmp.Or(strings.Trim(name, "-"), f.Name)); !fields[name].IsValid() {
				fields[name] = value
			}
			queue = append(queue, value)
		}
	}
	return fields
}

func notAField(path string) error {
	return fault.Invalid("the codec does not store %.256q as it is given; to encrypt or compress, use a Transformer", strings.TrimPrefix(path, "."))
}

// lostChange returns where after differs from before, and again does not follow it.
func lostChange(before, after, again any) (path string, lost bool) {
	if equal(before, after) {
		return "", false
	}
	switch after := after.(type) {
	case document:
		was, _ := before.(document)
		kept, _ := again.(document)
		names := maps.Clone(after)
		maps.Copy(names, was)
		for name := range names {
			if path, lost := lostChange(was[name], after[name], kept[name]); lost {
				return "." + name + path, true
			}
		}
		return "", false
	case []any:
		if kept, _ := again.([]any); len(kept) == len(after) {
			for i := range after {
				if path, lost := lostChange(nil, after[i], kept[i]); lost {
					return fmt.Sprintf("[%d]%s", i, path), true
				}
			}
			return "", false
		}
	}
	return "", !equal(after, again) && (!isZero(after) || !isZero(again))
}

// ignoredZero returns where after has a new zero or null, and the value has something
// else. A codec may omit a zero, so only the plain view can tell.
func ignoredZero(s *shape, before, after, plain document) (path string, ignored bool) {
	spelling := s.spellings(plain)
	for name, value := range after {
		was, existed := before[name]
		seen := plain[spelling(name)]
		if existed && equal(was, value) {
			continue
		}
		inner, isObject := value.(document)
		if !isObject && isZero(value) && !isZero(seen) {
			return "." + name, true
		}
		innerBefore, _ := was.(document)
		innerPlain, _ := seen.(document)
		if path, ignored := ignoredZero(s.inside(name), innerBefore, inner, innerPlain); ignored {
			return "." + name + path, true
		}
	}
	return "", false
}
