// Package leases tests TTLs, sessions and named leases.
package leases

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
