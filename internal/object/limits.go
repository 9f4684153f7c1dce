package object

import (
	"bytes"
	"unicode/utf8"

	"sigs.k8s.io/structured-merge-diff/v6/schema"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	maxInputBytes = 2 << 20
	maxDepth      = 100
	// structured-merge-diff keeps fields in sorted slices, so an object of n fields
	// costs it n² moves. The sum of those squares may be that of one this wide.
	maxTrackedWidth = 20_000
	// maxConflictBytes bounds the paths in a conflict, which may all repeat one long name.
	maxConflictBytes = 2 << 20
)

// parseInput parses a patch or a configuration, once it is known to be within the limits.
func parseInput(what string, data []byte) (any, error) {
	if len(data) > maxInputBytes {
		return nil, tooLarge("the %s has %d bytes; the limit is %d", what, len(data), maxInputBytes)
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff")) // as some editors save it
	if !utf8.Valid(data) {
		return nil, fault.Invalid("the %s is not UTF-8", what)
	}
	depth, members := scan(data)
	if depth > maxDepth {
		return nil, tooDeep(what)
	}
	value, err := parseValue(what, data)
	if err == nil && countMembers(value) != members {
		return nil, fault.Invalid("the %s has one name twice in an object", what)
	}
	return value, err
}

func parseInputDocument(what string, data []byte) (document, error) {
	value, err := parseInput(what, data)
	if err != nil {
		return nil, err
	}
	return asDocument(what, value)
}

// scan returns how deep JSON is nested, and how many members its objects have.
func scan(data []byte) (deepest, members int) {
	depth, inString := 0, false
	for i := 0; i < len(data); i++ {
		switch b := data[i]; {
		case b == '"':
			inString = !inString
		case inString && b == '\\':
			i++
		case inString:
		case b == '{' || b == '[':
			depth++
			deepest = max(deepest, depth)
		case b == '}' || b == ']':
			depth--
		case b == ':':
			members++
		}
	}
	return deepest, members
}

func countMembers(value any) (n int) {
	switch v := value.(type) {
	case document:
		for _, member := range v {
			n += 1 + countMembers(member)
		}
	case []any:
		for _, item := range v {
			n += countMembers(item)
		}
	}
	return n
}

func tooDeep(what string) error {
	return tooLarge("the %s is nested more than %d deep", what, maxDepth)
}

// nestsWithin reports whether value has at most that many levels. It looks no deeper.
func nestsWithin(value any, levels int) bool {
	switch v := value.(type) {
	case document:
		for _, member := range v {
			if levels == 0 || !nestsWithin(member, levels-1) {
				return false
			}
		}
		return levels > 0
	case []any:
		for _, item := range v {
			if levels == 0 || !nestsWithin(item, levels-1) {
				return false
			}
		}
		return levels > 0
	default:
		return true
	}
}

// checkTrackable refuses an object whose owners would take too long to work out.
func (t objectType) checkTrackable(what string, doc document) error {
	if !nestsWithin(doc, maxDepth) {
		return tooDeep(what)
	}
	var sum int64
	t.walk(t.TypeRef, doc, func(value any, _ *schema.List) { sum += squaredWidth(value) })
	if sum > maxTrackedWidth*maxTrackedWidth {
		return tooLarge("the %s is too wide for its fields to have owners; the limit is %d side by side", what, maxTrackedWidth)
	}
	return nil
}

func squaredWidth(value any) int64 {
	members, _ := value.(document)
	items, _ := value.([]any)
	width := int64(len(members) + len(items))
	return width * width
}

// squaredWidths adds up the squaredWidth of everything in value.
func squaredWidths(value any) int64 {
	sum := squaredWidth(value)
	switch v := value.(type) {
	case document:
		for _, member := range v {
			sum += squaredWidths(member)
		}
	case []any:
		for _, item := range v {
			sum += squaredWidths(item)
		}
	}
	return sum
}
