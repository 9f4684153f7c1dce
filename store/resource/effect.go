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
// They are nil if the two agree, for the codec is then as good as JSON.
func (c *Collection[T]) views(doc document) (again, plain document, err error) {
	if _, isJSON := c.cfg.Codec.(jsonCodec[T]); isJSON {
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
	if plain, _ = parseDocument("value", data); equal(again, plain) {
		return nil, nil, nil
	}
	return again, plain, nil
}

// checkCodecKeeps refuses a change that the codec would not store as it is.
func (c *Collection[T]) checkCodecKeeps(before, after document) error {
	again, _, err := c.views(after)
	if again == nil {
		return err
	}
	if path, lost := lostChange(before, after, again); lost {
		return notAField(path)
	}
	return nil
}

// checkRemovals refuses a merge patch's null for a field that the value still has.
func (c *Collection[T]) checkRemovals(merged, changes document) error {
	_, plain, err := c.views(merged)
	if plain == nil {
		return err
	}
	if path, kept := keptRemoval(c.shape, changes, plain); kept {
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

func keptRemoval(s *shape, changes, plain document) (path string, kept bool) {
	spelling := s.spellings(plain)
	for name, change := range changes {
		value := plain[spelling(name)]
		if change == nil && !isZero(value) {
			return "." + name, true
		}
		innerChanges, _ := change.(document)
		inner, _ := value.(document)
		if path, kept := keptRemoval(s.inside(name), innerChanges, inner); kept {
			return "." + name + path, true
		}
	}
	return "", false
}
