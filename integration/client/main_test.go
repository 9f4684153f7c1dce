// Package client tests etcd's client types on a Store.
package client

import (
	"testing"

	"github.com/modrev-kv/modrev/integration/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
