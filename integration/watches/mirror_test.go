package watches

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
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
)

// churn changes two keys in each revision until the test ends.
func churn(t *testing.T, c *etcdtest.Cluster) {
	client := rig.EtcdClient(t, c.Config())
	done := rig.Background(func() error {
		for n := 0; t.Context().Err() == nil; n++ {
			_, _ = client.Txn(t.Context()).Then(
				clientv3.OpPut(fmt.Sprint("/m/", n%50), strconv.Itoa(n)), clientv3.OpDelete(fmt.Sprint("/m/", (n+25)%50))).Commit()
			rig.Lasting(t.Context(), time.Millisecond)
		}
		return nil
	})
	t.Cleanup(func() { assert.NoError(t, <-done) })
}

func TestMirrorServesWholeRevisionsLocally(t *testing.T) {
	c, other := rig.Start(t)
	rig.Set(t, other, "/m/k", "1")
	s := rig.Open(t, c.Config())
	m, ctx := rig.OpenMirror(t, s, ""), rig.Within(t, rig.Patience)

	written := rig.Set(t, other, "/m/k", "2")
	got, err := m.Get(ctx, "/m/k", mirror.ReadOptions{MinRevision: written})
	require.NoError(t, err)
	assert.Equal(t, written, got.Revision)
	got.KV.Value[0] = '!'
	least := rig.Set(t, other, "/elsewhere", "")
	if !rig.TellsProgress(t, c) { // The copy then does not hear of a write outside its prefix.
		least = written
	}
	counted, err := m.Count(ctx, "/m/", mirror.ReadOptions{MinRevision: least})
	require.NoError(t, err)
	assert.EqualValues(t, 1, counted.Count)
	require.ErrorIs(t, rig.Second(m.Get(ctx, "/elsewhere", mirror.ReadOptions{})), store.ErrInvalid)
	require.ErrorIs(t, rig.Second(m.List(ctx, "/", mirror.ReadOptions{})), store.ErrInvalid)

	churn(t, c)
	for range 100 {
		written = rig.Mirrored(t, m, other, written+1).Revision
	}
	require.NoError(t, s.Close())
	rig.Mirrored(t, m, other, 0)
	require.ErrorIs(t, rig.Second(m.Get(ctx, "/m/k", mirror.ReadOptions{MinRevision: 1 << 40})), store.ErrClosed)
	require.NoError(t, m.Close())
	require.ErrorIs(t, rig.Second(m.Get(ctx, "/m/k", mirror.ReadOptions{})), mirror.ErrClosed)
}

func TestMirrorRidesOutAnOutageAndACompaction(t *testing.T) {
	c, other := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	file := filepath.Join(t.TempDir(), "mirror.db")
	long := "/m/" + strings.Repeat("k", 40_000)
	rig.Fill(t, c, []string{"/m/doomed", "/m/\xff", long + "1", long + "2"}, 10)
	first := rig.OpenMirror(t, rig.Open(t, cfg), file)
	saved := rig.Mirrored(t, first, other, rig.Remove(t, other, long+"1"))
	assert.True(t, saved.InTouch)
	_, err := mirror.Open(t.Context(), other, "/m/", mirror.Options{File: file})
	require.ErrorContains(t, err, "another mirror")

	link.Cut()
	rig.Eventually(t, "it is out of touch", func() bool { return !rig.Mirrored(t, first, other, 0).InTouch })
	require.ErrorIs(t, first.Err(), store.ErrUnavailable)
	require.NoError(t, first.Close())
	info, err := os.Stat(file)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())

	s := rig.Open(t, cfg, store.WithLazyConnect())
	m := rig.OpenMirror(t, s, file)
	assert.Equal(t, mirror.State{Revision: saved.Revision}, rig.Mirrored(t, m, other, 0).State)
	deleted := rig.Remove(t, other, "/m/doomed")
	rig.CompactAll(t, other)
	link.Heal()
	assert.Len(t, rig.Mirrored(t, m, other, deleted).Kvs, 2)
	rig.Eventually(t, "it is in touch", func() bool { return rig.Mirrored(t, m, other, 0).InTouch })
	require.NoError(t, m.Err())

	require.NoError(t, m.Close())
	link.Cut()
	assert.Len(t, rig.Mirrored(t, rig.OpenMirror(t, s, file), other, deleted).Kvs, 2)
}

func TestForeignMirrorFileIsRefusedAndLeftAlone(t *testing.T) {
	_, s := rig.Start(t)
	file := filepath.Join(t.TempDir(), "mirror.db")
	rig.Set(t, s, "/m/k", "v")
	require.NoError(t, rig.OpenMirror(t, s, file).Close())
	original, err := os.ReadFile(file)
	require.NoError(t, err)

	another := etcdtest.New(t)
	rig.Fill(t, another, rig.Numbered("/m/", 500), 1)
	statusDenied := rig.Open(t, rig.Intercept(another.Config(), func(method, _ string, call func() error) error {
		if method == pb.Maintenance_Status_FullMethodName {
			return rpctypes.ErrGRPCPermissionDenied
		}
		return call()
	}))
	require.ErrorIs(t, rig.Second(mirror.Open(t.Context(), s, "/other/", mirror.Options{File: file})), mirror.ErrMismatch)
	require.ErrorIs(t, rig.Second(mirror.Open(t.Context(), rig.Open(t, another.Config()), "/m/", mirror.Options{File: file})), mirror.ErrMismatch)
	require.ErrorIs(t, rig.Second(mirror.Open(t.Context(), statusDenied, "/m/", mirror.Options{File: file})), mirror.ErrMismatch)

	// Offline, the mistake shows only when the cluster does.
	another.Members()[0].Link().Cut()
	m := rig.OpenMirror(t, rig.Open(t, another.Config(), store.WithLazyConnect()), file)
	another.Members()[0].Link().Heal()
	require.ErrorIs(t, rig.Second(m.Get(rig.Within(t, rig.Patience), "/m/k", mirror.ReadOptions{MinRevision: 3})), mirror.ErrMismatch)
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
				c, s := rig.Start(t)
				link, cfg := rig.OwnLink(t, c)
				rig.Set(t, s, "/m/kept", "")
				restore, file := rig.BackUp(t, c.Members()[0]), filepath.Join(t.TempDir(), "mirror.db")
				m := rig.OpenMirror(t, rig.Open(t, cfg), file)
				rig.Mirrored(t, m, s, rig.Set(t, s, "/m/lost", "before"))
				if link.Cut(); closed {
					require.NoError(t, m.Close())
				}

				restore()
				s = rig.Open(t, c.Config())
				rig.Set(t, s, afterwards, "after")
				revision := rig.Set(t, s, "/elsewhere", "")
				if link.Heal(); closed {
					m = rig.OpenMirror(t, rig.Open(t, cfg), file)
				}
				rig.Mirrored(t, m, s, revision)
			})
		}
	}
}

// grpc-proxy resumes its own watch, so the mirror's does not break.
func TestMirrorNoticesARestoreBehindAProxy(t *testing.T) {
	c, s := rig.Start(t)
	link, cfg := rig.OwnLink(t, c)
	cfg.Endpoints[0] = rig.GRPCProxy(t, cfg.Endpoints[0], zap.NewNop())
	restore := rig.BackUp(t, c.Members()[0])
	m := rig.OpenMirror(t, rig.Open(t, cfg), "")
	rig.Mirrored(t, m, s, rig.Set(t, s, "/m/lost", ""))
	rig.Set(t, s, "/elsewhere", "") // of which the copy will not hear
	link.Cut()
	rig.Lasting(t.Context(), 4*time.Second)
	restore()
	s = rig.Open(t, c.Config())
	rig.Set(t, s, "/m/new", "")
	rig.Set(t, s, "/elsewhere", "")
	revision := rig.Set(t, s, "/m/newer", "")
	link.Heal()
	rig.Mirrored(t, m, s, revision)
}

func TestMirrorNoticesARestoreThatDiffersInAnOldValue(t *testing.T) {
	c, s := rig.Start(t)
	restore, file := rig.BackUp(t, c.Members()[0]), filepath.Join(t.TempDir(), "mirror.db")
	history := func(oldest string) {
		rig.Set(t, s, "/m/oldest", oldest)
		rig.Fill(t, c, rig.Numbered("/m/", 200), 1)
	}
	history("lost")
	require.NoError(t, rig.OpenMirror(t, s, file).Close())
	restore()
	s = rig.Open(t, c.Config())
	history("true")
	rig.Mirrored(t, rig.OpenMirror(t, s, file), s, rig.Set(t, s, "/elsewhere", ""))
}

func TestMirrorBehindABlackHoleSaysWhy(t *testing.T) {
	c, s := rig.Start(t)
	file := filepath.Join(t.TempDir(), "mirror.db")
	require.NoError(t, rig.OpenMirror(t, s, file).Close())
	link, cfg := rig.OwnLink(t, c)
	link.Freeze()
	require.ErrorIs(t, rig.OpenMirror(t, rig.Open(t, cfg, store.WithLazyConnect()), file).Err(), store.ErrUnavailable)
}

const victimVariable = "MODREV_TEST_MIRROR"

// TestMirrorVictim is the process that the next test kills.
func TestMirrorVictim(t *testing.T) {
	endpoint, file, isVictim := strings.Cut(os.Getenv(victimVariable), " ")
	if !isVictim {
		t.Skip("runs only as a child of TestKilledMirrorLeavesAWholeRevision")
	}
	s := rig.Open(t, clientv3.Config{Endpoints: []string{endpoint}})
	fmt.Println("opening")
	m := rig.OpenMirror(t, s, file)
	require.ErrorIs(t, rig.Second(m.Count(rig.Within(t, rig.Patience), "/m/", mirror.ReadOptions{MinRevision: 1 << 40})), context.DeadlineExceeded)
}

func TestKilledMirrorLeavesAWholeRevision(t *testing.T) {
	c, s := rig.Start(t)
	churn(t, c)
	link, cfg := rig.OwnLink(t, c)
	link.Cut()
	offline := rig.Open(t, cfg, store.WithLazyConnect())
	file, random := filepath.Join(t.TempDir(), "mirror.db"), rand.New(rand.NewPCG(4, 4))
	revisions := map[int64]bool{}
	for kills := 0; len(revisions) < 4; kills++ {
		require.Less(t, kills, 60, "the file does not advance")
		victim := exec.Command(os.Args[0], "-test.run=^TestMirrorVictim$")
		victim.Env = append(os.Environ(), victimVariable+"="+c.Config().Endpoints[0]+" "+file)
		output, err := victim.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, victim.Start())
		require.NoError(t, rig.Second(bufio.NewReader(output).ReadString('\n')))
		rig.Lasting(t.Context(), time.Duration(random.IntN(1+60*kills))*time.Millisecond)
		require.NoError(t, victim.Process.Kill())
		require.Error(t, victim.Wait())

		if _, err := os.Stat(file); err == nil {
			m := rig.OpenMirror(t, offline, file)
			revisions[rig.Mirrored(t, m, s, 0).Revision] = true
			require.NoError(t, m.Close())
		}
	}
}
