// Package resources tests typed collections.
package resources

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
