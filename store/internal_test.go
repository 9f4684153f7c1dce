package store

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOldestVersions(t *testing.T) {
	for version, want := range map[string][2]bool{
		"3.4.40": {true, true}, "3.5.21": {true, true}, "3.5.22": {false, true}, "3.5.33": {false, false},
		"3.6.1": {true, true}, "3.7.0-rc.1": {false, true}, "3.8.0": {false, false}, "": {false, false},
	} {
		assert.Equal(t, want, [2]bool{tooOld(version, oldestSupported), tooOld(version, oldestForSharing)}, version)
	}
}
