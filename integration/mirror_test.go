package integration

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

func openMirror(t *testing.T, s *store.Store, file string) *mirror.Mirror {
	t.Helper()
	m, err := mirror.Open(within(t, patience), s, "/m/", mirror.Options{File: file})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, m.Close()) })
	return m
}

// mirrored returns the copy once it has reached revision, and checks it against
// what etcd had at the revision that it claims.
func mirrored(t *testing.T, m *mirror.Mirror, s *store.Store, revision int64) mirror.ListResponse {
	t.Helper()
	got, err := m.List(within(t, patience), "/m/", mirror.ReadOptions{MinRevision: revision})
	require.NoError(t, err)
	require.GreaterOrEqual(t, got.Revision, revision)
	want, err := s.List(t.Context(), "/m/", store.ListOptions{Revision: got.Revision})
	require.NoError(t, err)
	require.Equal(t, fmt.Sprint(want.Kvs), fmt.Sprint(got.Kvs))
	return got
}

// churn changes two keys in each revision until the test ends.
func churn(t *testing.T, c *etcdtest.Cluster) {
	client := etcdClient(t, c.Config())
	done := background(func() error {
		for n := 0; t.Context().Err() == nil; n++ {
			_, _ = client.Txn(t.Context()).Then(
				clientv3.OpPut(fmt.Sprint("/m/", n%50), strconv.Itoa(n)), clientv3.OpDelete(fmt.Sprint("/m/", (n+25)%50))).Commit()
			lasting(t.Context(), time.Millisecond)
		}
		return nil
	})
	t.Cleanup(func() { assert.NoError(t, <-done) })
}

func TestMirrorServesWholeRevisionsLocally(t *testing.T) {
	c, other := start(t)
	set(t, other, "/m/k", "1")
	s := open(t, c.Config())
	m, ctx := openMirror(t, s, ""), within(t, patience)

	written := set(t, other, "/m/k", "2")
	got, err := m.Get(ctx, "/m/k", mirror.ReadOptions{MinRevision: written})
	require.NoError(t, err)
	assert.Equal(t, written, got.Revision)
	got.KV.Value[0] = '!'
	counted, err := m.Count(ctx, "/m/", mirror.ReadOptions{MinRevision: set(t, other, "/elsewhere", "")})
	require.NoError(t, err)
	assert.EqualValues(t, 1, counted.Count)
	require.ErrorIs(t, second(m.Get(ctx, "/elsewhere", mirror.ReadOptions{})), store.ErrInvalid)
	require.ErrorIs(t, second(m.List(ctx, "/", mirror.ReadOptions{})), store.ErrInvalid)

	churn(t, c)
	for range 100 {
		written = mirrored(t, m, other, written+1).Revision
	}
	require.NoError(t, s.Close())
	mirrored(t, m, other, 0)
	require.ErrorIs(t, second(m.Get(ctx, "/m/k", mirror.ReadOptions{MinRevision: 1 << 40})), store.ErrClosed)
	require.NoError(t, m.Close())
	require.ErrorIs(t, second(m.Get(ctx, "/m/k", mirror.ReadOptions{})), mirror.ErrClosed)
}

func TestMirrorRidesOutAnOutageAndACompaction(t *testing.T) {
	c, other := start(t)
	link, cfg := ownLink(t, c)
	file := filepath.Join(t.TempDir(), "mirror.db")
	long := "/m/" + strings.Repeat("k", 40_000)
	fill(t, c, []string{"/m/doomed", "/m/\xff", long + "1", long + "2"}, 10)
	first := openMirror(t, open(t, cfg), file)
	saved := mirrored(t, first, other, remove(t, other, long+"1"))
	assert.True(t, saved.InTouch)
	_, err := mirror.Open(t.Context(), other, "/m/", mirror.Options{File: file})
	require.ErrorContains(t, err, "another mirror")

	link.Cut()
	eventually(t, "it is out of touch", func() bool { return !mirrored(t, first, other, 0).InTouch })
	require.ErrorIs(t, first.Err(), store.ErrUnavailable)
	require.NoError(t, first.Close())
	info, err := os.Stat(file)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())

	s := open(t, cfg, store.WithLazyConnect())
	m := openMirror(t, s, file)
	assert.Equal(t, mirror.State{Revision: saved.Revision}, mirrored(t, m, other, 0).State)
	deleted := remove(t, other, "/m/doomed")
	compactAll(t, other)
	link.Heal()
	assert.Len(t, mirrored(t, m, other, deleted).Kvs, 2)
	eventually(t, "it is in touch", func() bool { return mirrored(t, m, other, 0).InTouch })
	require.NoError(t, m.Err())

	require.NoError(t, m.Close())
	link.Cut()
	assert.Len(t, mirrored(t, openMirror(t, s, file), other, deleted).Kvs, 2)
}

func TestForeignMirrorFileIsRefusedAndLeftAlone(t *testing.T) {
	_, s := start(t)
	file := filepath.Join(t.TempDir(), "mirror.db")
	set(t, s, "/m/k", "v")
	require.NoError(t, openMirror(t, s, file).Close())
	original, err := os.ReadFile(file)
	require.NoError(t, err)

	another := etcdtest.New(t)
	fill(t, another, numbered("/m/", 500), 1)
	statusDenied := open(t, intercept(another.Config(), func(method, _ string, call func() error) error {
		if method == pb.Maintenance_Status_FullMethodName {
			return rpctypes.ErrGRPCPermissionDenied
		}
		return call()
	}))
	require.ErrorIs(t, second(mirror.Open(t.Context(), s, "/other/", mirror.Options{File: file})), mirror.ErrMismatch)
	require.ErrorIs(t, second(mirror.Open(t.Context(), open(t, another.Config()), "/m/", mirror.Options{File: file})), mirror.ErrMismatch)
	require.ErrorIs(t, second(mirror.Open(t.Context(), statusDenied, "/m/", mirror.Options{File: file})), mirror.ErrMismatch)

	// Offline, the mistake shows only when the cluster does.
	another.Members()[0].Link().Cut()
	m := openMirror(t, open(t, another.Config(), store.WithLazyConnect()), file)
	another.Members()[0].Link().Heal()
	require.ErrorIs(t, second(m.Get(within(t, patience), "/m/k", mirror.ReadOptions{MinRevision: 3})), mirror.ErrMismatch)
	require.NoError(t, m.Close())

	left, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, original, left)
}

func TestMirrorNoticesARestoreThatWasWrittenPast(t *testing.T) {
	t.Parallel()
	for name, afterwards := range map[string]string{"other keys": "/m/new", "other values": "/m/lost"} {
		for _, closed := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s/closed=%v", name, closed), func(t *testing.T) {
				c, s := start(t)
				link, cfg := ownLink(t, c)
				set(t, s, "/m/kept", "")
				restore, file := backUp(t, c.Members()[0]), filepath.Join(t.TempDir(), "mirror.db")
				m := openMirror(t, open(t, cfg), file)
				mirrored(t, m, s, set(t, s, "/m/lost", "before"))
				if link.Cut(); closed {
					require.NoError(t, m.Close())
				}

				restore()
				s = open(t, c.Config())
				set(t, s, afterwards, "after")
				revision := set(t, s, "/elsewhere", "")
				if link.Heal(); closed {
					m = openMirror(t, open(t, cfg), file)
				}
				mirrored(t, m, s, revision)
			})
		}
	}
}

// grpc-proxy resumes its own watch, so the mirror's does not break.
func TestMirrorNoticesARestoreBehindAProxy(t *testing.T) {
	c, s := start(t)
	link, cfg := ownLink(t, c)
	cfg.Endpoints[0] = grpcProxy(t, cfg.Endpoints[0], zap.NewNop())
	restore := backUp(t, c.Members()[0])
	m := openMirror(t, open(t, cfg), "")
	mirrored(t, m, s, set(t, s, "/m/lost", ""))
	set(t, s, "/elsewhere", "") // of which the copy will not hear
	link.Cut()
	lasting(t.Context(), 4*time.Second)
	restore()
	s = open(t, c.Config())
	set(t, s, "/m/new", "")
	set(t, s, "/elsewhere", "")
	revision := set(t, s, "/m/newer", "")
	link.Heal()
	mirrored(t, m, s, revision)
}

func TestMirrorNoticesARestoreThatDiffersInAnOldValue(t *testing.T) {
	c, s := start(t)
	restore, file := backUp(t, c.Members()[0]), filepath.Join(t.TempDir(), "mirror.db")
	history := func(oldest string) {
		set(t, s, "/m/oldest", oldest)
		fill(t, c, numbered("/m/", 200), 1)
	}
	history("lost")
	require.NoError(t, openMirror(t, s, file).Close())
	restore()
	s = open(t, c.Config())
	history("true")
	mirrored(t, openMirror(t, s, file), s, set(t, s, "/elsewhere", ""))
}

func TestMirrorBehindABlackHoleSaysWhy(t *testing.T) {
	c, s := start(t)
	file := filepath.Join(t.TempDir(), "mirror.db")
	require.NoError(t, openMirror(t, s, file).Close())
	link, cfg := ownLink(t, c)
	link.Freeze()
	require.ErrorIs(t, openMirror(t, open(t, cfg, store.WithLazyConnect()), file).Err(), store.ErrUnavailable)
}

const victimVariable = "MODREV_TEST_MIRROR"

// TestMirrorVictim is the process that the next test kills.
func TestMirrorVictim(t *testing.T) {
	endpoint, file, isVictim := strings.Cut(os.Getenv(victimVariable), " ")
	if !isVictim {
		t.Skip("runs only as a child of TestKilledMirrorLeavesAWholeRevision")
	}
	s := open(t, clientv3.Config{Endpoints: []string{endpoint}})
	fmt.Println("opening")
	m := openMirror(t, s, file)
	require.ErrorIs(t, second(m.Count(within(t, patience), "/m/", mirror.ReadOptions{MinRevision: 1 << 40})), context.DeadlineExceeded)
}

func TestKilledMirrorLeavesAWholeRevision(t *testing.T) {
	c, s := start(t)
	churn(t, c)
	link, cfg := ownLink(t, c)
	link.Cut()
	offline := open(t, cfg, store.WithLazyConnect())
	file, random := filepath.Join(t.TempDir(), "mirror.db"), rand.New(rand.NewPCG(4, 4))
	revisions := map[int64]bool{}
	for kills := 0; len(revisions) < 4; kills++ {
		require.Less(t, kills, 60, "the file does not advance")
		victim := exec.Command(os.Args[0], "-test.run=^TestMirrorVictim$")
		victim.Env = append(os.Environ(), victimVariable+"="+c.Config().Endpoints[0]+" "+file)
		output, err := victim.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, victim.Start())
		require.NoError(t, second(bufio.NewReader(output).ReadString('\n')))
		lasting(t.Context(), time.Duration(random.IntN(1+60*kills))*time.Millisecond)
		require.NoError(t, victim.Process.Kill())
		require.Error(t, victim.Wait())

		if _, err := os.Stat(file); err == nil {
			m := openMirror(t, offline, file)
			revisions[mirrored(t, m, s, 0).Revision] = true
			require.NoError(t, m.Close())
		}
	}
}
