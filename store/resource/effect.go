package resource

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
)

// A patch works on the codec's bytes. Those of a codec that encrypts or wraps a
// value are not its fields, so a patch would store its own input beside them, in
// clear, and change nothing that the type can see. This file refuses that.

// views returns doc as the codec would store it again, and as encoding/json would.
// Both are nil if what is stored is plain JSON, and plain is if there is no such view.
func (c *Collection[T]) views(doc document) (again, plain document, err error) {
	if _, isJSON := c.cfg.Codec.(jsonCodec[T]); isJSON && c.hidden == nil {
		return nil, nil, nil
	}
	if !nestsWithin(doc, maxPointerDepth) {
		return nil, nil, tooDeep("result")
	}
	data, err := formatDocument(doc)
	if err != nil {
		return nil, nil, err
	}
	if again, err = c.reencode(data); err != nil {
		return nil, nil, err
	}
	value, _ := c.decode(data)    // it has just been decoded
	data, _ = json.Marshal(value) // a type that JSON cannot hold has no such view
	if plain, _ = parseDocument("value", data); !equal(again, plain) {
		return again, plain, nil
	}
	// A MarshalJSON that writes none of its struct's fields is a codec of its own.
	for name := range again {
		if c.hidden.field(name) != nil {
			return nil, nil, nil
		}
	}
	if c.hidden == nil {
		return nil, nil, nil
	}
	return again, nil, nil
}

// checkCodecKeeps refuses a change that the codec would not store as it is.
func (c *Collection[T]) checkCodecKeeps(before, after document) error {
	again, plain, err := c.views(after)
	if again == nil {
		return err
	}
	path, lost := lostChange(before, after, again)
	if !lost {
		path, lost = ignoredZero(c.shape, before, after, again, plain)
	}
	if lost {
		return notAField(path)
	}
	return nil
}

// checkRemovals refuses a merge patch's null for a field that the value still has.
func (c *Collection[T]) checkRemovals(target, merged, changes document) error {
	again, plain, err := c.views(merged)
	if again == nil {
		return err
	}
	if plain == nil { // then only what was stored can be removed
		again = target
	}
	if path, kept := ignoredZero(c.shape, nil, changes, again, plain); kept {
		return notAField(path)
	}
	return nil
}

func notAField(path string) error {
	return invalid("the codec does not store %.256q as it is given; to encrypt or compress, use a Transformer", strings.TrimPrefix(path, "."))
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

// ignoredZero returns where after has a new zero or null that the value does not
// follow. A codec may omit a zero, so only plain can tell; without it, again must have it.
func ignoredZero(s *shape, before, after, again, plain document) (path string, ignored bool) {
	spelling := s.spellings(plain)
	for name, value := range after {
		was, existed := before[name]
		if existed && equal(was, value) {
			continue
		}
		inner, isObject := value.(document)
		kept, isKept := again[name]
		seen := plain[spelling(name)]
		if !isObject && isZero(value) && (!isZero(seen) || plain == nil && !isKept) {
			return "." + name, true
		}
		innerBefore, _ := was.(document)
		innerAgain, _ := kept.(document)
		innerPlain, _ := seen.(document)
		if innerPlain == nil && plain != nil {
			continue
		}
		if path, ignored := ignoredZero(s.inside(name), innerBefore, inner, innerAgain, innerPlain); ignored {
			return "." + name + path, true
		}
	}
	return "", false
}
