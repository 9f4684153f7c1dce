// Package connection tests how a Store opens, signs in, routes its calls and reports on itself.
package connection

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
