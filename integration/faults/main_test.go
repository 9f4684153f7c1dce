// Package faults tests that faults, and badly behaved callers, mislead and hurt nobody.
package faults

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
