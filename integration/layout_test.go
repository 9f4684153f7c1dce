package integration

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/modrev-kv/modrev/"

func TestImportsGoOneWay(t *testing.T) {
	for importer, forbidden := range map[string][]string{
		"store": {"go.etcd.io/etcd/server", "go.etcd.io/bbolt", "k8s.io/", "sigs.k8s.io/", "github.com/google/btree", "gonum.org", module + "store/"},
		"lease": {module + "store"},
		"txn":   {module + "store", module + "lease"},
	} {
		linked, err := exec.Command("go", "list", "-deps", module+importer).Output()
		require.NoError(t, err)
		assert.Contains(t, string(linked), module+"internal/fault")
		for _, prefix := range forbidden {
			assert.NotContains(t, strings.TrimSuffix(string(linked), module+importer+"\n"), prefix, importer)
		}
	}
	goMod, err := os.ReadFile("../go.mod")
	require.NoError(t, err)
	assert.NotRegexp(t, `replace|k8s\.io/(api|apimachinery|apiserver|client-go) `, string(goMod))
}
