package conn

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOldestVersions(t *testing.T) {
	for version, want := range map[Version][2]bool{
		"3.4.40": {false, false}, "3.5.21": {false, false}, "3.5.22": {true, false}, "3.5.33": {true, true},
		"3.6.1": {false, false}, "3.7.0-rc.1": {true, false}, "3.8.0": {true, true}, "": {false, false},
	} {
		assert.Equal(t, want, [2]bool{version.has(Progress), version.has(Nesting)}, version)
	}
}
