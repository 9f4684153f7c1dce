package mirror

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

const fixtureKeys, fixturePageSize = 200, 4096

func fixtureKeyValue(i int) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key: fmt.Appendf(nil, "/m/%03d\xff", i), Value: bytes.Repeat([]byte{byte(i)}, 40),
		CreateRevision: 2, ModRevision: int64(2 + i), Version: 3, Lease: 4,
	}
}

func version1(t testing.TB) []byte {
	packed, err := os.ReadFile("testdata/mirror-v1.db.gz")
	require.NoError(t, err)
	reader, err := gzip.NewReader(bytes.NewReader(packed))
	require.NoError(t, err)
	data, err := io.ReadAll(reader)
	require.NoError(t, err)
	return data
}

// openCopy wants data either to hold the fixture's keys and take a write, or to
// be refused and left as it is.
func openCopy(t *testing.T, path string, data []byte) (accepted bool) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, data, fileMode))
	f, s, err := openFile(path, "/m/")
	if err != nil {
		require.ErrorIs(t, err, ErrDamaged)
		left, err := os.ReadFile(path)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, left))
		return false
	}
	defer func() { require.NoError(t, f.close()) }()
	assert.EqualValues(t, 0xc1, s.clusterID)
	assert.EqualValues(t, 300, s.revision)
	require.Equal(t, fixtureKeys, s.tree.Len())
	for i := range fixtureKeys {
		require.Equal(t, newEntry(fixtureKeyValue(i)), s.get(string(fixtureKeyValue(i).Key)))
	}
	f.db.NoSync = true
	require.NoError(t, f.write(s, nil))
	return true
}

func TestFileOfVersion1Opens(t *testing.T) {
	assert.True(t, openCopy(t, filepath.Join(t.TempDir(), "m"), version1(t)))
}

func TestDamagedFileIsRefusedAndLeftAlone(t *testing.T) {
	whole, path := version1(t), filepath.Join(t.TempDir(), "m")
	for _, data := range [][]byte{[]byte("text"), make([]byte, 1<<16), whole[:100], whole[:3*fixturePageSize]} {
		assert.False(t, openCopy(t, path, data))
	}
	refused, random := 0, rand.New(rand.NewPCG(5, 5))
	for page := 0; page < len(whole); page += fixturePageSize {
		for _, damage := range []func(page []byte){
			func(p []byte) { p[15] ^= 0x40 },                            // a huge overflow
			func(p []byte) { p[10], p[11], p[22] = 0xff, 0xff, 1 },      // a huge count
			func(p []byte) { copy(p[24:], p[:8]) },                      // a branch to itself
			func(p []byte) { binary.NativeEndian.PutUint64(p[16:], 5) }, // a free page that is in use
			func(p []byte) { p[random.IntN(64)] ^= 1 << random.IntN(8) },
			func(p []byte) { p[random.IntN(len(p))] ^= 1 << random.IntN(8) },
		} {
			data := bytes.Clone(whole)
			if damage(data[page:][:fixturePageSize]); !openCopy(t, path, data) {
				refused++
			}
		}
	}
	assert.Greater(t, refused, 30)
}

func FuzzDamagedFile(f *testing.F) {
	whole := version1(f)
	f.Add(uint32(4*fixturePageSize+10), []byte{0xff})
	f.Fuzz(func(t *testing.T, offset uint32, damage []byte) {
		data := bytes.Clone(whole)
		copy(data[int(offset)%len(data):], damage)
		openCopy(t, filepath.Join(t.TempDir(), "m"), data)
	})
}

func TestARefusalByTheSystemIsNoDamage(t *testing.T) {
	for _, refusal := range []error{syscall.ENOLCK, syscall.ENOMEM, &os.PathError{Err: syscall.EACCES}} {
		assert.Equal(t, refusal, blame(refusal))
	}
	require.ErrorIs(t, blame(errBadPage), ErrDamaged)
}

func TestDraftIsClosedWhileItIsRenamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "m")
	f, _, err := openFile(path, "/m/")
	require.NoError(t, err)
	refusal := error(syscall.EACCES)
	f.rename = func(from, to string) error {
		db, err := openDB(from, false)
		require.NoError(t, err, "Windows does not rename a file that is open")
		require.NoError(t, db.Close())
		if refusal != nil {
			return refusal
		}
		return os.Rename(from, to)
	}
	require.ErrorIs(t, f.write(newSnapshot(1, 2), nil), refusal)
	refusal = nil
	require.NoError(t, f.write(newSnapshot(1, 3), nil))
	require.NoError(t, f.write(newSnapshot(1, 4), nil))
	require.NoError(t, f.close())
	f, s, err := openFile(path, "/m/")
	require.NoError(t, err)
	assert.EqualValues(t, 4, s.revision)
	require.NoError(t, f.close())
}
