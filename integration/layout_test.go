package integration

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/modrev-kv/modrev/"

func goList(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	require.NoError(t, err)
	return string(out)
}

func TestImportsGoDownTheTableOfTheArchitecture(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	require.NoError(t, err)
	table, _, _ := strings.Cut(string(page), "\n## Words")
	rowOf := map[string]int{}
	for row, line := range strings.Split(table, "\n| ")[1:] {
		cell, _, _ := strings.Cut(line, " | ")
		for _, name := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cell, -1) {
			rowOf[module+name[1]] = row
		}
	}
	for line := range strings.Lines(goList(t, "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"store/...")) {
		if importer, imports, _ := strings.Cut(line, " "); strings.HasPrefix(importer, module) {
			require.Contains(t, rowOf, importer)
			for imported := range strings.FieldsSeq(imports) {
				assert.True(t, !strings.HasPrefix(imported, module) || rowOf[imported] > rowOf[importer], "%s imports %s", importer, imported)
			}
		}
	}
}

func TestStoreBringsLittleWithIt(t *testing.T) {
	assert.NotRegexp(t, `go.etcd.io/(etcd/server|bbolt)|k8s.io/|btree`, goList(t, "-deps", module+"store"))
	goMod, err := os.ReadFile("../go.mod")
	require.NoError(t, err)
	assert.NotRegexp(t, `replace|k8s\.io/(api|apimachinery|apiserver|client-go) |/plot|google/btree`, string(goMod))
}
