package conn

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/modrev-kv/modrev/internal/conn/core"
	"github.com/modrev-kv/modrev/internal/fault"
)

// This file adds and removes members, as the user and the name server say.

const (
	lookupTimeout = 10 * time.Second
	// maxAddresses of one name become members.
	maxAddresses = 16
)

// addEndpoint appends a member for e, unless there is one. The caller holds mu,
// or has not yet shared the Cluster.
func (c *Cluster) addEndpoint(e endpoint, configured bool) error {
	if slices.ContainsFunc(c.members, func(m *member) bool { return m.target == e.target }) {
		return nil
	}
	return c.insertMember(len(c.members), &member{endpoint: e}, configured)
}

func (c *Cluster) insertMember(i int, m *member, configured bool) (err error) {
	m.cluster = c
	m.main, err = m.addConn(core.Main)
	if err != nil {
		return err
	}
	m.state = c.core.AddMember(m.String(), configured)
	m.main.state = m.state.AddConn(core.Main, time.Now())
	c.members = slices.Insert(c.members, i, m)
	return nil
}

// removeMembers drops those that are gone. The caller holds mu.
func (c *Cluster) removeMembers(gone func(*member) bool) {
	c.members = slices.DeleteFunc(c.members, func(m *member) bool {
		if !gone(m) {
			return false
		}
		c.core.RemoveMember(m.state)
		healthy := m.state.Problem() == ""
		c.workers.Go(func() { m.retire(healthy) })
		return true
	})
}

// retire closes a member that is no longer among the endpoints. If it is healthy, its calls may finish
// first. Calls that can resume on another member at no cost are cancelled at once.
func (m *member) retire(healthy bool) {
	cause := fault.Unavailable("the member's address is no longer in use")
	defer m.close(cause)
	for ticks := time.Tick(core.Tick); healthy && m.cancelResumable(cause) > 0; {
		select {
		case <-ticks:
		case <-m.cluster.ctx.Done():
			return
		}
	}
}

// cancelResumable makes m refuse new calls, and cancels the calls that can resume elsewhere. It returns how
// many others are still running.
func (m *member) cancelResumable(cause *fault.Error) (left int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = cause
	for _, conn := range m.conns {
		for call := range conn.calls {
			if call.traffic.watch || call.traffic.renewal || call.Kind == core.SmallRead {
				call.cancel(cause)
			} else {
				left++
			}
		}
	}
	return left
}

// SetEndpoints replaces the endpoints. As in clientv3, the new ones use TLS if the old
// ones did. It logs and leaves out those that are not valid, and changes nothing if that is all.
func (c *Cluster) SetEndpoints(texts []string) {
	c.update(func(time.Time) {
		var wanted []endpoint
		for _, text := range texts {
			e, err := parseEndpoint(text, c.members[0].secure)
			if err != nil {
				c.log.write(core.Log{Level: slog.LevelWarn, Message: "etcd endpoint left out", Attrs: []slog.Attr{slog.Any("reason", err)}})
				continue
			}
			if e.host != "" && !strings.Contains(e.name, "://") {
				scheme := "http://"
				if e.secure {
					scheme = "https://"
				}
				e.name = scheme + e.name
			}
			wanted = append(wanted, e)
		}
		if len(wanted) == 0 {
			return
		}
		before := slices.Clone(c.members)
		c.removeMembers(func(m *member) bool {
			return !slices.ContainsFunc(wanted, func(e endpoint) bool { return e.target == m.target })
		})
		for _, m := range c.members {
			m.state.Configure()
		}
		for _, e := range wanted {
			_ = c.addEndpoint(e, true) // the same options have dialled before
		}
		if !slices.Equal(before, c.members) {
			c.redirections++
			c.core.Redirected()
		}
	})
}

// SameEndpoints reports whether a and b name the same addresses in the same order, whatever their schemes.
func SameEndpoints(a, b []string) bool {
	return slices.EqualFunc(a, b, func(a, b string) bool {
		first, _ := parseEndpoint(a, false)
		second, _ := parseEndpoint(b, false)
		return first.target == second.target
	})
}

// String names m in logs and errors.
func (m *member) String() string {
	if m.address.IsValid() {
		return m.name + " (" + m.address.String() + ")"
	}
	return m.name
}

// resolvable reports whether e has a host name that is ours to look up. It is
// not if gRPC would hand it to a proxy.
func (e endpoint) resolvable() bool {
	if _, err := netip.ParseAddr(e.host); err == nil || e.host == "" {
		return false
	}
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "https", Host: net.JoinHostPort(e.host, e.port)}})
	return proxy == nil && err == nil
}

// dialName connects to m's address. If m has none yet, it looks up the endpoint's name. Should that have
// several addresses, each of them becomes a member.
func (m *member) dialName(ctx context.Context, hostPort string) (net.Conn, error) {
	var dialer net.Dialer
	if m.address.IsValid() {
		return dialer.DialContext(ctx, "tcp", net.JoinHostPort(m.address.String(), m.port))
	}
	addresses, err := lookUp(ctx, m.host)
	if err != nil {
		return nil, err
	}
	// One address of each family is one host, and the dialer tries both.
	oneHost := len(addresses) == 1 || len(addresses) == 2 && addresses[0].Is4() != addresses[1].Is4()
	if !oneHost {
		m.cluster.setAddresses(m.endpoint, addresses)
	}
	return dialer.DialContext(ctx, "tcp", hostPort)
}

func lookUp(ctx context.Context, host string) ([]netip.Addr, error) {
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i, address := range addresses {
		addresses[i] = address.Unmap()
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	addresses = slices.Compact(addresses)
	return addresses[:min(len(addresses), maxAddresses)], err
}

// startResolving looks up e's name again. The caller holds mu.
func (c *Cluster) startResolving(e endpoint) {
	if c.resolving[e.target] {
		return
	}
	c.resolving[e.target] = true
	c.workers.Go(func() {
		ctx, cancel := context.WithTimeout(c.ctx, lookupTimeout)
		defer cancel()
		if addresses, err := lookUp(ctx, e.host); err == nil { // or else the old ones stay
			c.setAddresses(e, addresses)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.resolving, e.target)
	})
}

// setAddresses gives e a member for each address. One that is healthy stays
// even if it is not listed: it has calls, and a name server may list only some.
func (c *Cluster) setAddresses(e endpoint, addresses []netip.Addr) {
	c.update(func(time.Time) {
		first := slices.IndexFunc(c.members, func(m *member) bool { return m.target == e.target })
		if first < 0 {
			return // it has left the cluster meanwhile
		}
		configured := c.members[first].state.Configured()
		c.removeMembers(func(m *member) bool {
			stays := m.state.Problem() == "" || slices.Contains(addresses, m.address)
			return m.target == e.target && !stays
		})
		for _, address := range slices.Backward(addresses) {
			if !slices.ContainsFunc(c.members, func(m *member) bool { return m.target == e.target && m.address == address }) {
				_ = c.insertMember(first, &member{endpoint: e, address: address}, configured) // the same options have dialled before
			}
		}
	})
}
