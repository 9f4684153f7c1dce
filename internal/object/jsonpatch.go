package object

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
)

// This file is RFC 6902, on a parsed document. The libraries for it parse the
// document again at each level, and let a small patch cost gigabytes.

const (
	maxPatchOperations = 1000
	maxCopiedBytes     = 2 << 20
	// maxPatchSteps bounds the items that inserts and removals move along a list.
	maxPatchSteps = 32 << 20
	// A pointer may also lead through metadata.managedFields to the owner of a field.
	maxPointerDepth = maxDepth + 5
)

// pointer is an RFC 6901 pointer, unescaped.
type pointer []string

// isIn reports whether p leads to a place, or into it.
func (p pointer) isIn(place ...string) bool {
	return len(p) >= len(place) && slices.Equal(p[:len(place)], place)
}

type operation struct {
	op         string
	path, from pointer
	value      any
}

func parseJSONPatch(data []byte) ([]operation, error) {
	value, err := parseInput("patch", data)
	if err != nil {
		return nil, err
	}
	list, ok := value.([]any)
	if !ok {
		return nil, fault.Invalid("the patch is not a list of JSON Patch operations")
	}
	if len(list) > maxPatchOperations {
		return nil, tooLarge("the patch has %d operations; the limit is %d", len(list), maxPatchOperations)
	}
	operations := make([]operation, len(list))
	for i, item := range list {
		members, _ := item.(document)
		if operations[i], err = parseOperation(members); err != nil {
			return nil, fmt.Errorf("operation %d of the patch: %w", i, err)
		}
	}
	return operations, nil
}

func parseOperation(members document) (o operation, err error) {
	o.op, _ = members["op"].(string)
	switch o.op {
	case "add", "replace", "test":
		var given bool
		if o.value, given = members["value"]; !given {
			return o, fault.Invalid("it has no value")
		}
	case "move", "copy":
		if o.from, err = parsePointer(members, "from"); err != nil {
			return o, err
		}
	case "remove":
	default:
		return o, fault.Invalid("its op is not add, remove, replace, move, copy or test")
	}
	o.path, err = parsePointer(members, "path")
	return o, err
}

var unescape = strings.NewReplacer("~1", "/", "~0", "~")

func parsePointer(members document, name string) (pointer, error) {
	text, ok := members[name].(string)
	switch {
	case !ok || text != "" && text[0] != '/':
		return nil, fault.Invalid("its %s is missing, or does not start with a slash", name)
	case strings.Count(text, "~") != strings.Count(text, "~0")+strings.Count(text, "~1"):
		return nil, fault.Invalid("its %s has a ~ that is neither ~0 nor ~1", name)
	case strings.Count(text, "/") > maxPointerDepth:
		return nil, tooDeep(name)
	}
	p := strings.Split(text, "/")[1:]
	for i := range p {
		p[i] = unescape.Replace(p[i])
	}
	return p, nil
}

// patcher applies operations to a value that it owns.
type patcher struct {
	root          any
	shape         *shape
	copied, steps int
}

func applyJSONPatch(ctx context.Context, target document, s *shape, operations []operation) (document, error) {
	p := &patcher{root: target, shape: s}
	for i, o := range operations {
		err := p.apply(o)
		if err == nil && p.steps > maxPatchSteps {
			err = tooLarge("the patch has moved more than %d items along their lists", maxPatchSteps)
		}
		if err != nil {
			return nil, fmt.Errorf("operation %d of the patch, %s at %.256q: %w", i, o.op, "/"+strings.Join(o.path, "/"), err)
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
	return asDocument("result", p.root)
}

var errNoSuchPlace = fault.Invalid("there is no such place")

func (p *patcher) apply(o operation) error {
	switch o.op {
	case "add":
		return p.add(o.path, clone(o.value))
	case "remove":
		_, err := p.remove(o.path)
		return err
	case "replace":
		at, err := p.find(o.path)
		if err == nil {
			at.set(clone(o.value))
		}
		return err
	case "move":
		return p.move(o.from, o.path)
	case "copy":
		return p.copy(o.from, o.path)
	default:
		at, err := p.find(o.path)
		if errors.Is(err, errNoSuchPlace) || err == nil && !equal(at.value, o.value) {
			return fmt.Errorf("%w: the test failed", ErrConflict)
		}
		return err
	}
}

// place is where a value is.
type place struct {
	value any
	shape *shape
	set   func(any)
}

func (p *patcher) find(path pointer) (place, error) {
	at := place{p.root, p.shape, func(v any) { p.root = v }}
	for _, token := range path {
		switch parent := at.value.(type) {
		case document:
			name := p.spelling(at, token)
			value, found := parent[name]
			if !found {
				return place{}, errNoSuchPlace
			}
			at = place{value, at.shape.inside(name), func(v any) { parent[name] = v }}
		case []any:
			i, err := parseIndex(token, len(parent)-1)
			if err != nil {
				return place{}, err
			}
			at = place{parent[i], at.shape.inside(token), func(v any) { parent[i] = v }}
		default:
			return place{}, errNoSuchPlace
		}
	}
	return at, nil
}

// spelling returns the name that token has in the object at a place.
func (p *patcher) spelling(at place, token string) string {
	object := at.value.(document)
	if _, found := object[token]; !found && at.shape.field(token) != nil {
		const stepsPerName = 32 // looking at a name costs about as much as moving this many items
		p.steps += stepsPerName * len(object)
	}
	return at.shape.spellings(object)(token)
}

func parseIndex(token string, last int) (int, error) {
	i, err := strconv.Atoi(token)
	switch {
	case token != "-" && (err != nil || i < 0 || strconv.Itoa(i) != token):
		return 0, fault.Invalid("%.32q is no index into a list", token)
	case token == "-" || i > last:
		return 0, errNoSuchPlace
	default:
		return i, nil
	}
}

func (p *patcher) add(path pointer, value any) error {
	if len(path) == 0 {
		p.root = value
		return nil
	}
	at, err := p.find(path[:len(path)-1])
	if err != nil {
		return err
	}
	switch token := path[len(path)-1]; parent := at.value.(type) {
	case document:
		parent[p.spelling(at, token)] = value
	case []any:
		i := len(parent)
		if token != "-" {
			if i, err = parseIndex(token, len(parent)); err != nil {
				return err
			}
		}
		p.steps += len(parent) - i
		at.set(slices.Insert(parent, i, value))
	default:
		return errNoSuchPlace
	}
	return nil
}

func (p *patcher) remove(path pointer) (any, error) {
	if len(path) == 0 {
		return nil, fault.Invalid("the whole object cannot be removed")
	}
	removed, err := p.find(path)
	if err != nil {
		return nil, err
	}
	at, _ := p.find(path[:len(path)-1]) // it was on the way
	switch token := path[len(path)-1]; parent := at.value.(type) {
	case document:
		delete(parent, p.spelling(at, token))
	case []any:
		i, _ := parseIndex(token, len(parent))
		p.steps += len(parent) - i
		at.set(slices.Delete(parent, i, i+1))
	}
	return removed.value, nil
}

func (p *patcher) move(from, to pointer) error {
	if slices.Equal(from, to) {
		_, err := p.find(from)
		return err
	}
	if to.isIn(from...) {
		return fault.Invalid("a value cannot be moved into itself")
	}
	value, err := p.remove(from)
	if err != nil {
		return err
	}
	return p.add(to, value)
}

func (p *patcher) copy(from, to pointer) error {
	at, err := p.find(from)
	if err != nil {
		return err
	}
	if !nestsWithin(at.value, maxPointerDepth) {
		return tooDeep("copy")
	}
	if p.copied += sizeOf(at.value); p.copied > maxCopiedBytes {
		return tooLarge("the patch copies more than %d bytes", maxCopiedBytes)
	}
	return p.add(to, clone(at.value))
}

// sizeOf returns about what value takes as JSON.
func sizeOf(value any) int {
	size := 2
	switch v := value.(type) {
	case string:
		size += len(v)
	case document:
		for name, member := range v {
			size += len(name) + 3 + sizeOf(member)
		}
	case []any:
		for _, item := range v {
			size += sizeOf(item)
		}
	}
	return size
}
