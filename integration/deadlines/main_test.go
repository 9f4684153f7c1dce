// Package deadlines tests failover within a deadline. It runs beside no other package,
// and those of its tests that make load run one at a time, so that each has the machine.
package deadlines

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
