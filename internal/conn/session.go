package conn

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Login is a user's name and password, or else a token.
type Login struct{ Username, Password, Token string }

// LoginFunc supplies the Login for each sign-in.
type LoginFunc func(context.Context) (Login, error)

// session holds the auth token, and what it takes to get another. signin.go gets one.
type session struct {
	token     atomic.Pointer[string] // nil if the next call must sign in first, and empty if no token is needed
	usesToken atomic.Bool            // the last Login was a token

	mu      sync.Mutex
	login   LoginFunc                  // nil if the token never changes
	clients map[*clientv3.Client]Login // what each client's fields held when they were last read
	last    *signIn                    // the newest sign-in, which may be running; nil before the first
}

func (s *session) init(cfg clientv3.Config, login LoginFunc) {
	s.login, s.clients = login, map[*clientv3.Client]Login{}
	if login == nil {
		s.use(Login{cfg.Username, cfg.Password, cfg.Token})
	}
}

// use makes l the credentials. The caller holds mu.
func (s *session) use(l Login) {
	if l.Token == "" && l.Username != "" && l.Password != "" {
		s.login = func(context.Context) (Login, error) { return l, nil }
		s.token.Store(nil)
		return
	}
	s.login = nil
	s.token.Store(&l.Token)
	s.usesToken.Store(l.Token != "")
}

// FollowLogin lets a program rotate its credentials as it would on etcd's client, by assigning to
// the Username, Password or Token of client. Like that client, the Cluster reads those fields only
// in a call that needs a new token.
func (c *Cluster) FollowLogin(client *clientv3.Client) (stop func()) {
	s := &c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clients[client] = Login{client.Username, client.Password, client.Token}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.clients, client)
	}
}

// readClients takes up credentials that a program has assigned since the last time. The caller holds mu.
func (s *session) readClients() {
	for client, last := range s.clients {
		if now := (Login{client.Username, client.Password, client.Token}); now != last {
			s.clients[client] = now
			s.use(now)
		}
	}
}

// UsesToken reports whether the Cluster was given a token, and not a password.
func (c *Cluster) UsesToken() bool { return c.session.usesToken.Load() }

// blamesToken reports whether failure says that the call's token is no good, or that it needs one.
func blamesToken(failure error) bool {
	return errors.Is(failure, rpctypes.ErrInvalidAuthToken) || errors.Is(failure, rpctypes.ErrUserEmpty) || errors.Is(failure, rpctypes.ErrAuthOldRevision)
}

// expire deals with a call that was sent with the token used, and has failed. If the token is to blame, it
// drops the token, so that the next call signs in. It reports whether another attempt may be accepted.
func (s *session) expire(used *string, failure *fault.Error) bool {
	if !blamesToken(failure) {
		return false
	}
	s.mu.Lock()
	s.readClients()
	s.mu.Unlock()
	// A certificate's user is looked up afresh for each attempt.
	return s.drop(used) || errors.Is(failure, rpctypes.ErrAuthOldRevision) && !s.usesToken.Load()
}

var errTokenRefused = errors.New("it refuses the auth token")

// isCurrent reports whether token is a real one, and the one that new calls get.
func (s *session) isCurrent(token *string) bool {
	return token != nil && *token != "" && s.token.Load() == token
}

// drop makes the next call sign in, unless the token used has already been replaced, or there is no login
// with which to replace it. It reports whether the next call will have another token.
func (s *session) drop(used *string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.login != nil {
		s.token.CompareAndSwap(used, nil)
	}
	return s.login != nil || s.token.Load() != used
}

// Direct runs call, which goes to one member on a connection that the caller
// has chosen, with the token in its context. If etcd refuses the token, Direct
// renews it and runs call again. It returns call's own error.
func (c *Cluster) Direct(ctx context.Context, call func(context.Context) error) error {
	const attempts = 3
	for attempt := 1; ; attempt++ {
		token, signInErr := c.signIn(ctx)
		if signInErr != nil && !fault.IsTransient(signInErr) {
			return signInErr
		}
		// Without a quorum nobody can sign in, but the member may need no token.
		err := call(withToken(ctx, token, false))
		if err == nil || signInErr != nil || attempt == attempts || !c.session.expire(token, fault.Classify(ctx, err)) {
			return err
		}
	}
}

// DropToken makes the next call sign in, if the Cluster can do that.
func (c *Cluster) DropToken() { c.session.drop(c.session.token.Load()) }

// withToken returns ctx with the metadata that a request to etcd needs. With requireLeader, a member that
// has no leader refuses the request at once, so the caller knows that it was not applied.
func withToken(ctx context.Context, token *string, requireLeader bool) context.Context {
	md, ok := metadata.FromOutgoingContext(ctx)
	if !ok && !requireLeader && (token == nil || *token == "") {
		return metadata.NewOutgoingContext(ctx, onlyVersion)
	} else if !ok {
		md = metadata.MD{}
	}
	md[rpctypes.MetadataClientAPIVersionKey] = apiVersion
	if token != nil && *token != "" {
		// etcd reads the first token, and the caller's may be for another service.
		md[rpctypes.TokenFieldNameGRPC] = slices.Insert(md[rpctypes.TokenFieldNameGRPC], 0, *token)
	}
	if requireLeader {
		md[rpctypes.MetadataRequireLeaderKey] = hasLeader
	}
	return metadata.NewOutgoingContext(ctx, md)
}

var apiVersion, hasLeader = []string{version.APIVersion}, []string{rpctypes.MetadataHasLeader}

// onlyVersion is the metadata of most calls. They can share it, since gRPC hands out only copies.
var onlyVersion = metadata.MD{rpctypes.MetadataClientAPIVersionKey: apiVersion}

// RequiresLeader reports whether the caller used clientv3.WithRequireLeader.
func RequiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return slices.Contains(md.Get(rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}
