package client

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
)

// callMethod calls a method of client by its name, with arguments that do no harm to the cluster,
// and describes the result. It follows a result that is a stream to its first item.
func callMethod(ctx context.Context, client *clientv3.Client, name string) string {
	endpoint := client.Endpoints()[0]
	text := cmp.Or(map[string]string{"Status": endpoint, "HashKV": endpoint, "Defragment": endpoint, "Dial": endpoint, "Downgrade": "x"}[name], "k")
	arguments := []any{text, clientv3.OpGet("k"), &clientv3.AlarmMember{}, zap.NewNop(), []string{"not a URL"}}
	method := reflect.ValueOf(client).MethodByName(name)
	var in []reflect.Value
	for parameter := range method.Type().Ins() {
		switch i := slices.IndexFunc(arguments, func(a any) bool { return reflect.TypeOf(a) == parameter }); {
		case method.Type().IsVariadic() && len(in) == method.Type().NumIn()-1:
		case parameter == reflect.TypeFor[context.Context]():
			in = append(in, reflect.ValueOf(ctx))
		case i >= 0:
			in = append(in, reflect.ValueOf(arguments[i]))
		default:
			in = append(in, reflect.Zero(parameter))
		}
	}
	switch name {
	case "Watch":
		in = append(in, reflect.ValueOf(clientv3.WithCreatedNotify()))
	case "SetEndpoints":
		in = append(in, reflect.ValueOf(endpoint))
	}
	out := method.Call(in)
	if len(out) == 0 {
		return "nothing"
	}
	if name == "Dial" {
		defer func() { _ = out[0].Interface().(io.Closer).Close() }()
	}
	err, _ := out[len(out)-1].Interface().(error)
	if err == nil {
		err = firstItem(out[0].Interface())
	}
	return fmt.Sprintf("%T %v", err, err)
}

func firstItem(result any) (err error) {
	switch r := result.(type) {
	case clientv3.Txn:
		_, err = r.Then(clientv3.OpPut("k", "")).Commit()
	case clientv3.WatchChan:
		item := <-r
		err = item.Err()
	case clientv3.GetStreamChan:
		_, err = clientv3.GetStreamToGetResponse(r)
	case *clientv3.SnapshotResponse:
		_, err = io.Copy(io.Discard, r.Snapshot)
	case io.Reader:
		_, err = io.Copy(io.Discard, r)
	}
	return err
}

// methodNames returns the names of all of a client's exported methods but Close.
func methodNames() (names []string) {
	for method := range reflect.TypeFor[*clientv3.Client]().Methods() {
		if method.Name != "Close" {
			names = append(names, method.Name)
		}
	}
	return names
}

func TestEachMethodAnswersAsOnEtcdsClient(t *testing.T) {
	t.Parallel()
	cfg := etcdtest.New(t).Config()
	cfg.MaxUnaryRetries = 1 // or else it retries each call after Close for 2.5 s
	peer, ours, ctx := rig.EtcdClient(t, cfg), rig.NewClient(t, etcdtest.New(t).Config()), rig.Within(t, rig.Patience)
	for _, name := range methodNames() {
		assert.Equal(t, callMethod(ctx, peer, name), callMethod(ctx, ours, name), name)
	}
	assert.Equal(t, peer.Close(), ours.Close())
	assert.Equal(t, peer.Close(), ours.Close())
	for _, name := range methodNames() {
		// etcd's client dials a member anew for the first four. Whether the rest notice the end
		// before or after they have begun is a race.
		if !slices.Contains([]string{"Status", "HashKV", "Defragment", "Dial", "KeepAlive", "RequestProgress"}, name) {
			assert.Equal(t, callMethod(ctx, peer, name), callMethod(ctx, ours, name), "%s, after Close", name)
		}
	}
}

func TestEachMethodAnswersAsOnEtcdsClientWithoutAQuorum(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	cfg := c.Config()
	cfg.Endpoints, cfg.MaxUnaryRetries = cfg.Endpoints[:1], 5
	peer, ours := rig.EtcdClient(t, cfg), rig.NewClient(t, cfg)
	require.NoError(t, rig.Second(ours.Put(t.Context(), "k", "")))
	names, lacksMethods := methodNames(), rig.OlderThan(t, c, 7, 0)
	if rig.OlderThan(t, c, 5, 0) { // 3.4 lists its members without a quorum, which is a documented difference.
		names = slices.DeleteFunc(names, func(name string) bool { return name == "Sync" || name == "MemberList" })
	}
	c.Members()[0].Isolate()
	rig.Eventually(t, "it has no leader", func() bool {
		return rig.Must(peer.Status(t.Context(), cfg.Endpoints[0])).Leader == 0
	})
	late := rig.NewClient(t, cfg)
	rig.Concurrently(len(names), func(i int) {
		for _, requireLeader := range []bool{true, false} {
			var results [3]string
			rig.Concurrently(len(results), func(n int) {
				ctx := rig.Within(t, 4*time.Second)
				if requireLeader {
					ctx = clientv3.WithRequireLeader(ctx)
				}
				result := callMethod(ctx, []*clientv3.Client{peer, ours, late}[n], names[i])
				// On either client, the type of this error depends on whether the server sees the deadline pass first.
				timedOut := strings.Contains(result, "DeadlineExceeded") || strings.HasSuffix(result, context.DeadlineExceeded.Error())
				// etcd gives up on some calls at the caller's deadline too, with an error of its own. That can
				// reach etcd's client before the client's own timer has fired.
				if deadline, _ := ctx.Deadline(); timedOut || n == 0 && time.Now().After(deadline) {
					result = "the deadline passed"
				}
				results[n] = result
			})
			if lacksMethods && strings.Contains(results[0], "Unimplemented") {
				continue // An older version refuses a method that it lacks at once, but ours wait for a leader first.
			}
			assert.Equal(t, []string{results[0], results[0]}, results[1:], "%s, requiring a leader: %v", names[i], requireLeader)
		}
	})
}
