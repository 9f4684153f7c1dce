// Package docs checks the manual against the code.
package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func pages(t *testing.T) map[string]string {
	t.Helper()
	paths, err := filepath.Glob("*.md")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	texts := map[string]string{}
	for _, path := range append(paths, "../README.md", "../CONTRIBUTING.md", "../CHANGELOG.md") {
		texts[path] = read(t, path)
	}
	return texts
}

func withoutLayout(code string) string { return strings.Join(strings.Fields(code), " ") }

func TestEachGoBlockIsCompiled(t *testing.T) {
	var sources strings.Builder
	require.NoError(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".go") {
			sources.WriteString(withoutLayout(read(t, path)))
		}
		return err
	}))
	for path, text := range pages(t) {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			assert.True(t, strings.Contains(sources.String(), withoutLayout(block[1])), "%s shows code that no file has:\n%s", path, block[1])
		}
	}
}

func TestEachPageHasCodeOnItsFirstScreen(t *testing.T) {
	for path, text := range pages(t) {
		if filepath.Dir(path) == "." {
			assert.Regexp(t, "^# .*\n\n(.*\n){0,25}```", text, path)
		}
	}
}

func TestMakeTargetsAndLinksExist(t *testing.T) {
	makefile := read(t, "../Makefile")
	for path, text := range pages(t) {
		for _, command := range regexp.MustCompile("(?m)(?:^|`)make ([a-z-]+)").FindAllStringSubmatch(text, -1) {
			assert.True(t, strings.Contains(makefile, "\n"+command[1]+":"), "%s: %s", path, command[0])
		}
		for _, link := range regexp.MustCompile(`[^\s[]\]\((|[\w./-]+\.[a-z]+)(?:#([^)]*))?\)`).FindAllStringSubmatch(text, -1) {
			target := text
			if link[1] != "" {
				target = read(t, filepath.Join(filepath.Dir(path), link[1]))
			}
			if link[2] != "" {
				heading := regexp.MustCompile(`(?mi)^#+ ` + strings.ReplaceAll(link[2], "-", "[ -]") + "$")
				assert.True(t, heading.MatchString(strings.NewReplacer(".", "", "'", "").Replace(target)), "%s: %s", path, link[0])
			}
		}
	}
}
