package resource

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/singleflight"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/store"
)

const (
	descriptorVersion = 1
	catalogLife       = time.Minute
	maxCatalogs       = 256
)

// Descriptor says what a resource is called. Only Group may hold a dot.
type Descriptor struct {
	Group      string   `json:"group"`  // empty for the core group
	Plural     string   `json:"plural"` // required
	Singular   string   `json:"singular"`
	Kind       string   `json:"kind"`
	ShortNames []string `json:"shortNames"`
	Namespaced bool     `json:"namespaced"`
}

func (d Descriptor) fullName() string { return strings.ToLower(d.Plural + "." + d.Group) }

type storedDescriptor struct {
	Version int `json:"version"`
	Descriptor
}

// Discovery resolves the names of resources from descriptors in the Store. It
// is safe for concurrent use.
type Discovery struct {
	store  *store.Store
	prefix string

	loads      singleflight.Group
	registered atomic.Pointer[time.Time] // last, through this Discovery

	mu     sync.Mutex
	cached map[conn.Scope]*catalog // nobody is answered from what another was allowed to read
}

// catalog is every descriptor, from a read that began at asked.
type catalog struct {
	asked       time.Time
	descriptors []Descriptor
	undecodable error
}

// NewDiscovery returns the Discovery whose descriptors are kept under prefix,
// such as "/discovery/". It makes no request.
func NewDiscovery(s *store.Store, prefix string) *Discovery {
	d := &Discovery{store: s, prefix: strings.TrimSuffix(prefix, "/") + "/", cached: map[conn.Scope]*catalog{}}
	d.registered.Store(&time.Time{})
	return d
}

// Register stores a descriptor, in place of any with the same plural and group.
func (d *Discovery) Register(ctx context.Context, descriptor Descriptor) error {
	names := append([]string{descriptor.Plural, descriptor.Singular, descriptor.Kind}, descriptor.ShortNames...)
	var err error
	if descriptor.Plural == "" || strings.ContainsAny(strings.Join(names, ""), "./") || strings.Contains(descriptor.Group, "/") {
		err = fault.Invalid("a descriptor needs a plural, and its names must hold no dot or slash")
	} else {
		value, _ := json.Marshal(storedDescriptor{descriptorVersion, descriptor}) // these types always encode
		_, err = d.store.Update(ctx, d.prefix+descriptor.fullName(), func(current *mvccpb.KeyValue) (*store.Edit, error) {
			if bytes.Equal(current.GetValue(), value) {
				return nil, nil
			}
			return &store.Edit{Value: value}, nil
		}, store.UpdateOptions{})
		d.registered.Store(new(time.Now()))
	}
	if err != nil {
		return fmt.Errorf("register resource %.256q: %w", descriptor.fullName(), err)
	}
	return nil
}

// Resolve finds a resource as kubectl does: by plural, then singular, then
// kind, then short name, in any letter case. A suffix ".group" picks a group,
// and a bare "." the core one. It fails with ErrNotFound or ErrAmbiguous.
//
// Descriptors are cached for a minute, and concurrent lookups share a request.
// A name that the cache cannot resolve is looked up afresh.
func (d *Discovery) Resolve(ctx context.Context, name string) (Descriptor, error) {
	began := time.Now()
	d.mu.Lock()
	c := d.cached[conn.ScopeOf(ctx)]
	d.mu.Unlock()
	for {
		if c != nil && began.Sub(c.asked) < catalogLife && !c.asked.Before(*d.registered.Load()) {
			descriptor, err := c.resolve(name)
			if err == nil {
				return descriptor, nil
			}
			if !c.asked.Before(began) {
				return Descriptor{}, fmt.Errorf("resolve resource %.256q: %w", name, err)
			}
		}
		var err error
		c, err = d.load(ctx)
		if err != nil {
			return Descriptor{}, fmt.Errorf("resolve resource %.256q: %w", name, err)
		}
	}
}

func (d *Discovery) load(ctx context.Context) (*catalog, error) {
	scope := conn.ScopeOf(ctx)
	loading := d.loads.DoChan(string(scope), func() (any, error) {
		c := &catalog{asked: time.Now()}
		// Not under ctx, for others may be waiting. The Store bounds it.
		response, err := d.store.List(context.WithoutCancel(ctx), d.prefix, store.ListOptions{})
		if err != nil {
			return nil, err
		}
		for _, kv := range response.Kvs {
			var stored storedDescriptor
			err := json.Unmarshal(kv.Value, &stored)
			if err == nil && stored.Version == descriptorVersion {
				c.descriptors = append(c.descriptors, stored.Descriptor)
			} else if c.undecodable == nil {
				c.undecodable = &DecodeError{Key: string(kv.Key), Err: cmp.Or[error](err, errUnknownVersion)}
			}
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		if len(d.cached) == maxCatalogs {
			clear(d.cached)
		}
		d.cached[scope] = c
		return c, nil
	})
	select {
	case result := <-loading:
		c, _ := result.Val.(*catalog)
		return c, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

var namesByPrecedence = []func(Descriptor) []string{
	func(d Descriptor) []string { return []string{d.Plural} },
	func(d Descriptor) []string { return []string{d.Singular} },
	func(d Descriptor) []string { return []string{d.Kind} },
	func(d Descriptor) []string { return d.ShortNames },
}

func (c *catalog) resolve(name string) (Descriptor, error) {
	name, group, qualified := strings.Cut(name, ".")
	isName := func(candidate string) bool { return name != "" && strings.EqualFold(candidate, name) }
	for _, names := range namesByPrecedence {
		var found Descriptor
		var matches []string
		for _, d := range c.descriptors {
			if (!qualified || strings.EqualFold(d.Group, group)) && slices.ContainsFunc(names(d), isName) {
				found, matches = d, append(matches, d.fullName())
			}
		}
		if len(matches) > 1 {
			return Descriptor{}, fmt.Errorf("%w: it could be any of %q", ErrAmbiguous, matches)
		}
		if len(matches) == 1 {
			found.ShortNames = slices.Clone(found.ShortNames)
			return found, nil
		}
	}
	return Descriptor{}, errors.Join(ErrNotFound, c.undecodable)
}
