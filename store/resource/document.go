package resource

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"

	"github.com/modrev-kv/modrev/store"
)

const (
	maxInputBytes = 2 << 20
	maxDepth      = 100
)

// document is a JSON object in the form that structured-merge-diff takes.
// That knows only int64 and float64, so a number that neither holds exactly is
// kept as a string behind exactNumber, a byte that no decoded string can hold.
type document = map[string]any

const exactNumber = "\xff"

// checkInput bounds the work that a patch or a configuration can cause.
func checkInput(what string, data []byte) error {
	if len(data) > maxInputBytes {
		return fmt.Errorf("%w: the %s has %d bytes; the limit is %d", store.ErrTooLarge, what, len(data), maxInputBytes)
	}
	var value any
	if err := unmarshalExactly(data, &value); err != nil {
		return invalid("the %s: %w", what, redacted{err})
	}
	return checkDepth(what, value)
}

func checkDepth(what string, value any) error {
	if depth(value) > maxDepth {
		return fmt.Errorf("%w: the %s is nested more than %d deep", store.ErrTooLarge, what, maxDepth)
	}
	return nil
}

func depth(value any) (deepest int) {
	switch v := value.(type) {
	case document:
		for _, item := range v {
			deepest = max(deepest, depth(item))
		}
	case []any:
		for _, item := range v {
			deepest = max(deepest, depth(item))
		}
	default:
		return 0
	}
	return deepest + 1
}

func parseDocument(what string, data []byte) (document, error) {
	var value any
	if err := unmarshalExactly(data, &value); err != nil {
		return nil, invalid("the %s: %w", what, redacted{err})
	}
	doc, ok := mapLeaves(value, fromJSONNumber).(document)
	if !ok {
		return nil, invalid("the %s is not a JSON object", what)
	}
	return doc, nil
}

func formatDocument(doc document) ([]byte, error) {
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
	// A float64 of normal size holds any 15 digits.
	const exactDigits, leastNormal, exactIntegers = 15, 0x1p-1022, 1 << 53
	mantissa, _, _ := strings.Cut(strings.ToLower(string(number)), "e")
	digits := strings.Trim(strings.Replace(mantissa, ".", "", 1), "-0")
	switch f, err := number.Float64(); {
	case err != nil || len(digits) > exactDigits || digits != "" && math.Abs(f) < leastNormal:
		return exactNumber + string(number)
	case f == math.Trunc(f) && math.Abs(f) < exactIntegers:
		return int64(f)
	default:
		return f
	}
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
