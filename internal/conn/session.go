package conn

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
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

// session holds the auth token.
type session struct {
	token     atomic.Pointer[string] // nil: must sign in; empty: none is needed
	login     LoginFunc              // nil if the token never changes
	usesToken atomic.Bool            // the last Login was a token

	signing   chan struct{} // one sign-in at a time: each costs etcd a bcrypt
	lastToken string        // the last one fetched, to notice a LoginFunc that repeats it; guarded by signing
}

func (s *session) init(cfg clientv3.Config, login LoginFunc) {
	s.login, s.signing = login, make(chan struct{}, 1)
	if cfg.Username != "" && cfg.Password != "" {
		s.login = func(context.Context) (Login, error) {
			return Login{Username: cfg.Username, Password: cfg.Password}, nil
		}
	}
	if s.login == nil {
		s.token.Store(&cfg.Token)
		s.usesToken.Store(cfg.Token != "")
	}
}

// UsesToken reports whether the Cluster was given a token, and not a password.
func (c *Cluster) UsesToken() bool { return c.session.usesToken.Load() }

// expire drops the token used if failure blames it, and reports whether another
// attempt may be accepted.
func (s *session) expire(used *string, failure *fault.Error) bool {
	outdated := errors.Is(failure, rpctypes.ErrAuthOldRevision)
	if s.login == nil {
		// A certificate's user is looked up afresh for each attempt.
		return outdated && !s.usesToken.Load()
	}
	if !outdated && !errors.Is(failure, rpctypes.ErrInvalidAuthToken) && !errors.Is(failure, rpctypes.ErrUserEmpty) {
		return false
	}
	s.token.CompareAndSwap(used, nil)
	return true
}

// signIn returns the token, fetching one if need be. If it fails, the call
// that needed the token was not sent.
func (c *Cluster) signIn(ctx context.Context) (*string, error) {
	s := &c.session
	if token := s.token.Load(); token != nil {
		return token, nil
	}
	// The user's function runs on a goroutine of its own, so that one which ignores its
	// context cannot keep a call from ending.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	var token *string
	result := make(chan error, 1)
	for signing := s.signing; ; {
		select {
		case signing <- struct{}{}:
			signing = nil
			go func() {
				defer func() { <-s.signing }()
				var err error
				token, err = c.renewToken(ctx)
				result <- err
			}()
		case err := <-result:
			if err == nil {
				return token, nil
			} else if c.ctx.Err() == nil {
				return nil, fault.Classify(ctx, err).Unsent()
			}
		case <-ctx.Done():
			if c.ctx.Err() != nil {
				return nil, fault.Closed().Unsent()
			}
			return nil, fault.Classify(ctx, ctx.Err()).Unsent()
		}
	}
}

// renewToken fetches and stores a token, unless another caller just has. The caller holds signing.
func (c *Cluster) renewToken(ctx context.Context) (*string, error) {
	s := &c.session
	if token := s.token.Load(); token != nil {
		return token, nil
	}
	token, err := c.fetchToken(ctx)
	if err != nil {
		return nil, err
	}
	s.lastToken = token
	c.update(func(now time.Time) {
		c.core.SignedIn(now)
		s.token.Store(&token)
	})
	return &token, nil
}

func (c *Cluster) fetchToken(ctx context.Context) (string, error) {
	if c.ctx.Err() != nil {
		return "", fault.Closed()
	}
	s := &c.session
	login, err := s.login(ctx)
	switch {
	case err != nil:
		return "", &fault.Error{Class: fault.ErrUnavailable, Cause: fmt.Errorf("getting a login: %w", err), Transient: true}
	case login.Token != "" && login.Username+login.Password != "", login.Token == "" && (login.Username == "" || login.Password == ""):
		return "", &fault.Error{Class: fault.ErrInvalid, Cause: errors.New("a Login has either a Token, or a Username and a Password")}
	case login.Token != "" && login.Token == s.lastToken:
		// etcd has just refused this one. The next call may try it again.
		s.token.Store(&login.Token)
		return "", rpctypes.ErrGRPCInvalidAuthToken
	}
	s.usesToken.Store(login.Token != "")
	if login.Token != "" {
		return login.Token, nil
	}
	var reply pb.AuthenticateResponse
	err = c.invoke(ctx, nil, pb.Auth_Authenticate_FullMethodName, &pb.AuthenticateRequest{Name: login.Username, Password: login.Password}, &reply)
	if errors.Is(err, rpctypes.ErrAuthNotEnabled) {
		return "", nil
	}
	return reply.Token, err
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

// withToken adds the metadata of a call. With requireLeader, a member that
// has no leader refuses at once, which leaves the outcome certain.
func withToken(ctx context.Context, token *string, requireLeader bool) context.Context {
	if token != nil && *token != "" {
		if md, ok := metadata.FromOutgoingContext(ctx); ok {
			// etcd reads the first token, and the caller's may be for another service.
			md.Set(rpctypes.TokenFieldNameGRPC, slices.Insert(md.Get(rpctypes.TokenFieldNameGRPC), 0, *token)...)
			ctx = metadata.NewOutgoingContext(ctx, md)
		} else {
			ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, *token)
		}
	}
	if requireLeader {
		return metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataClientAPIVersionKey, version.APIVersion, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataClientAPIVersionKey, version.APIVersion)
}

// RequiresLeader reports whether the caller used clientv3.WithRequireLeader.
func RequiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return slices.Contains(md.Get(rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}
