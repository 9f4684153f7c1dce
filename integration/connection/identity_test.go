package connection

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
)

func TestNewClusterAtAnOldAddressIsFollowed(t *testing.T) {
	c, _ := rig.Start(t, etcdtest.WithMembers(3))
	restored := etcdtest.New(t)
	var replaced atomic.Bool
	s := rig.Open(t, rig.DialWith(c.Config(), func(ctx context.Context, to string) (net.Conn, error) {
		if replaced.Load() && to == rig.Address(c.Members()[0]) {
			to = rig.Address(restored.Members()[0])
		}
		return rig.DialTCP(ctx, to)
	}))
	rig.Set(t, s, "k", "old")
	for _, m := range c.Members() {
		m.Stop()
	}
	replaced.Store(true)
	assert.Nil(t, rig.Get(t, s, "k"))
}

func TestQuickerStrangerGetsNoWrite(t *testing.T) {
	t.Parallel()
	for name, opt := range map[string]etcdtest.Option{"plain": {}, "auth": etcdtest.WithAuth()} {
		t.Run(name, func(t *testing.T) {
			c, direct := rig.Start(t, opt)
			cfg := etcdtest.New(t, opt).Config()
			for range 2 {
				link, _ := rig.OwnLink(t, c)
				link.SetLatency(300 * time.Millisecond)
				cfg.Endpoints = append(cfg.Endpoints, link.Endpoint())
			}
			rig.Set(t, rig.Open(t, cfg), "k", "v")
			assert.NotNil(t, rig.Get(t, direct, "k"))
		})
	}
}

// resolveTo makes every name in this process have the given addresses, until the test ends.
func resolveTo(t *testing.T, addresses func() []netip.Addr) {
	answer := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		var size uint16
		_ = binary.Read(conn, binary.BigEndian, &size)
		query := make([]byte, size)
		_, _ = io.ReadFull(conn, query)
		var m dnsmessage.Message
		if m.Unpack(query) != nil {
			return
		}
		m.Response, m.Authoritative = true, true
		for _, address := range addresses() {
			if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
				header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}
				m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: address.As4()}})
			}
		}
		reply, _ := m.Pack()
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	original := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = original })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go answer(ours)
		return theirs, nil
	}}
}

// relay passes the connections of listener on to a member.
func relay(listener net.Listener, m *etcdtest.Member) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		server, err := net.Dial("tcp", rig.Address(m))
		if err != nil {
			return
		}
		for _, pair := range [][2]net.Conn{{client, server}, {server, client}} {
			go func() {
				_, _ = io.Copy(pair[0], pair[1])
				_ = pair[0].Close()
			}()
		}
	}
}

// It replaces the process's resolver, so it does not run in parallel.
func TestNameWithSeveralAddressesIsThoseMembers(t *testing.T) {
	rig.Slow(t)
	addresses := []netip.Addr{netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3"), netip.MustParseAddr("127.0.0.4")}
	var moved atomic.Bool
	resolveTo(t, func() []netip.Addr {
		if moved.Load() {
			return addresses[2:]
		}
		return addresses[:2]
	})
	c := etcdtest.New(t, etcdtest.WithMembers(3))
	port := strconv.Itoa(rig.Listen(t).Addr().(*net.TCPAddr).Port)
	for i, m := range c.Members() {
		listener, err := net.Listen("tcp", net.JoinHostPort(addresses[i].String(), port))
		if err != nil {
			t.Skip("needs more of 127.0.0.0/8:", err)
		}
		t.Cleanup(func() { _ = listener.Close() })
		go relay(listener, m)
	}
	cfg := c.Config()
	cfg.Endpoints = []string{"etcd.localhost:" + port}
	t.Setenv("NO_PROXY", "*")

	c.Members()[0].Link().Freeze()
	s := rig.Open(t, cfg)
	rig.Set(t, s, "k", "v")
	status, err := s.Status(t.Context())
	require.NoError(t, err)
	require.Len(t, status.Members, 2)
	assert.Equal(t, store.MemberStatus{Endpoint: cfg.Endpoints[0], Address: "127.0.0.2", Role: store.RoleUnknown, Err: status.Members[0].Err}, status.Members[0])

	moved.Store(true)
	c.Members()[1].Link().Cut()
	assert.NotNil(t, rig.Get(t, s, "k"), "the name is looked up again")

	rig.Open(t, rig.DialWith(cfg, func(ctx context.Context, name string) (net.Conn, error) {
		assert.Equal(t, cfg.Endpoints[0], name, "a user's dialer gets the name")
		return rig.DialTCP(ctx, rig.Address(c.Members()[2]))
	}))
}

func TestNameThatGainsAnAddressFailsNoWrite(t *testing.T) {
	var grown atomic.Bool
	resolveTo(t, func() []netip.Addr {
		if grown.Load() {
			return []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2")}
		}
		return []netip.Addr{netip.MustParseAddr("127.0.0.1")}
	})
	t.Setenv("NO_PROXY", "*")
	c := etcdtest.New(t)
	cfg := c.Config()
	cfg.Endpoints[0] = strings.Replace(cfg.Endpoints[0], "127.0.0.1", "etcd.localhost", 1)
	s := rig.Open(t, cfg)
	c.Members()[0].Link().SetLatency(100 * time.Millisecond)
	ctx, stop := context.WithCancel(t.Context())
	creating := rig.Background(func() error { return createUntil(ctx, s) })
	rig.Eventually(t, "it writes", func() bool { return rig.Count(t, s, "/k/") > 0 })
	grown.Store(true)
	require.NoError(t, rig.Second(s.List(t.Context(), "/k/", store.ListOptions{}))) // which dials again
	rig.Eventually(t, "the addresses are members", func() bool { return rig.Healthy(t, s) == 2 })
	stop()
	require.NoError(t, rig.Receive(t, creating))
}
