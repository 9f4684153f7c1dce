package cluster

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/modrev-kv/modrev/internal/fault"
)

// session holds the auth token.
type session struct {
	token     atomic.Pointer[string] // nil: must sign in; empty: none is needed
	renewable bool
	signing   chan struct{} // one sign-in at a time: each costs etcd a bcrypt
}

func (s *session) init(cfg clientv3.Config) {
	s.renewable = cfg.Username != "" && cfg.Password != ""
	s.signing = make(chan struct{}, 1)
	if !s.renewable {
		s.token.Store(&cfg.Token)
	}
}

// expire drops the token used if failure blames it, and reports whether
// signing in again may help.
func (s *session) expire(used *string, failure *fault.Error) bool {
	blamed := errors.Is(failure, rpctypes.ErrInvalidAuthToken) ||
		errors.Is(failure, rpctypes.ErrAuthOldRevision) || errors.Is(failure, rpctypes.ErrUserEmpty)
	if !blamed || !s.renewable {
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
	select {
	case s.signing <- struct{}{}:
		defer func() { <-s.signing }()
	case <-ctx.Done():
		return nil, fault.Classify(ctx, ctx.Err()).Unsent()
	}
	if token := s.token.Load(); token != nil {
		return token, nil
	}
	request := &pb.AuthenticateRequest{Name: c.cfg.Username, Password: c.cfg.Password}
	var reply pb.AuthenticateResponse
	err := c.invoke(ctx, nil, pb.Auth_Authenticate_FullMethodName, request, &reply)
	if err != nil && !errors.Is(err, rpctypes.ErrAuthNotEnabled) {
		return nil, fault.Classify(ctx, err).Unsent()
	}
	s.token.Store(&reply.Token)
	return &reply.Token, nil
}

// Authorize returns ctx with the token, for a call on another connection.
func (c *Cluster) Authorize(ctx context.Context) (context.Context, error) {
	token, err := c.signIn(ctx)
	return withToken(ctx, token, false), err
}

// withToken adds the metadata of a call. With requireLeader, a member that
// has no leader refuses at once, which leaves the outcome certain.
func withToken(ctx context.Context, token *string, requireLeader bool) context.Context {
	if token != nil && *token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, *token)
	}
	if requireLeader {
		ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	}
	return ctx
}
