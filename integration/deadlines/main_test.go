// Package deadlines tests failover within a deadline. Its tests run one at a time, and
// beside no other package, so that they have the machine.
package deadlines

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
