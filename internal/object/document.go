package object

import (
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/modrev-kv/modrev/internal/fault"
)

// document is a JSON object in the form that structured-merge-diff takes.
// That knows only int64 and float64, so a number that neither holds exactly is
// kept as a string behind exactNumber, a byte that no decoded string can hold.
type document = map[string]any

const exactNumber = "\xff"

func parseValue(what string, data []byte) (any, error) {
	var value any
	if err := unmarshalExactly(data, &value); err != nil {
		return nil, fault.Invalid("the %s: %w", what, redacted{err})
	}
	return mapLeaves(value, fromJSONNumber), nil
}

func parseDocument(what string, data []byte) (document, error) {
	value, err := parseValue(what, data)
	if err != nil {
		return nil, err
	}
	return asDocument(what, value)
}

func asDocument(what string, value any) (document, error) {
	doc, ok := value.(document)
	if !ok {
		return nil, fault.Invalid("the %s is not a JSON object", what)
	}
	return doc, nil
}

func format(doc any) ([]byte, error) {
	return json.Marshal(mapLeaves(doc, toJSONNumber))
}

func fromJSONNumber(leaf any) any {
	number, ok := leaf.(json.Number)
	if !ok {
		return leaf
	}
	if n, err := number.Int64(); err == nil {
		return n
	}
	// A float64 is written with the fewest digits that tell it from the next.
	// From 1e21 it gets an exponent, which an integer type could not read back.
	const exactIntegers, leastWithExponent = 1 << 53, 1e21
	switch f, err := number.Float64(); {
	case math.Abs(f) >= leastWithExponent && !strings.ContainsAny(string(number), ".eE"):
		return exactNumber + string(number)
	case err != nil || digitsOf(string(number)) != digitsOf(strconv.FormatFloat(f, 'e', -1, 64)):
		return exactNumber + string(number)
	case f == math.Trunc(f) && math.Abs(f) < exactIntegers:
		return int64(f)
	default:
		return f
	}
}

func digitsOf(number string) string {
	mantissa, _, _ := strings.Cut(strings.ToLower(number), "e")
	return strings.Trim(strings.Replace(mantissa, ".", "", 1), "-0")
}

func toJSONNumber(leaf any) any {
	if text, ok := leaf.(string); ok && strings.HasPrefix(text, exactNumber) {
		return json.Number(text[len(exactNumber):])
	}
	return leaf
}

// mapLeaves returns a copy of value with each leaf converted.
func mapLeaves(value any, convert func(any) any) any {
	switch v := value.(type) {
	case document:
		mapped := make(document, len(v))
		for name, item := range v {
			mapped[name] = mapLeaves(item, convert)
		}
		return mapped
	case []any:
		mapped := make([]any, len(v))
		for i, item := range v {
			mapped[i] = mapLeaves(item, convert)
		}
		return mapped
	default:
		return convert(value)
	}
}

func clone(value any) any { return mapLeaves(value, func(leaf any) any { return leaf }) }

func cloneDocument(doc document) document { return clone(doc).(document) }

// equal compares two values as JSON does.
func equal(a, b any) bool {
	switch a := a.(type) {
	case document:
		b, ok := b.(document)
		return ok && maps.EqualFunc(a, b, equal)
	case []any:
		b, ok := b.([]any)
		return ok && slices.EqualFunc(a, b, equal)
	case float64:
		n, ok := b.(int64)
		return a == b || ok && a == float64(n) && int64(a) == n
	default:
		if f, ok := b.(float64); ok {
			return equal(f, a)
		}
		return a == b
	}
}

// isZero reports whether a Go type would read value as it reads an absent field.
func isZero(value any) bool {
	switch v := value.(type) {
	case document:
		for _, member := range v {
			if !isZero(member) {
				return false
			}
		}
		return true
	case []any:
		return len(v) == 0
	default:
		return v == nil || v == false || v == "" || v == int64(0)
	}
}
