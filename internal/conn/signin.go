package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/modrev-kv/modrev/internal/fault"
)

// Each sign-in costs etcd a bcrypt. So a password that etcd has refused is tried again only after a
// pause, which doubles from the first to the longest of these.
const firstSignInPause, longestSignInPause = 25 * time.Millisecond, 2 * time.Second

// signIn is one attempt to get a token, which all calls that need one wait for. It belongs to none
// of them, so it finishes even if it takes longer than any of them can wait.
type signIn struct {
	done chan struct{} // closed once the fields below are set

	login Login
	token string
	err   error
	ended time.Time
	pause time.Duration // how long to wait before trying the same login again; 0 unless etcd has refused it
}

// signIn returns the token, fetching one if need be. If it fails, the call
// that needed the token was not sent.
func (c *Cluster) signIn(ctx context.Context) (*string, error) {
	s := &c.session
	var refusal error // of a sign-in that had begun before this call
	for {
		token := s.token.Load()
		// Without a leader nobody can sign in. A caller who asked to be told so hears it from etcd,
		// which looks at the token only afterwards.
		if token != nil || c.route.Load().failure != nil && RequiresLeader(ctx) {
			return token, nil
		}
		attempt, isNew := c.joinSignIn()
		if attempt == nil {
			continue
		}
		c.noteWaiting(ctx)
		var err error
		select {
		case <-attempt.done:
			// The program may have replaced the login after that sign-in read it, so the next one decides.
			if err = attempt.err; err != nil && !fault.IsTransient(err) && !isNew && refusal == nil {
				refusal = err
				continue
			}
		case <-ctx.Done():
			err = cmp.Or(refusal, ctx.Err())
		case <-c.ctx.Done():
		}
		if c.ctx.Err() != nil {
			return nil, fault.Closed().AsNotApplied()
		} else if err != nil {
			return nil, fault.Classify(ctx, err).AsNotApplied()
		}
		return &attempt.token, nil
	}
}

// joinSignIn returns the sign-in that is running, and starts one if none is. It returns nil if there
// is a token by now.
func (c *Cluster) joinSignIn() (_ *signIn, isNew bool) {
	s := &c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.readClients(); s.token.Load() != nil {
		return nil, false
	}
	previous := &signIn{}
	if s.last != nil {
		select {
		case <-s.last.done:
			previous = s.last
		default:
			return s.last, false
		}
	}
	attempt, login := &signIn{done: make(chan struct{})}, s.login
	s.last = attempt
	// Close does not wait for this goroutine, since the user's function may ignore its context.
	go func() {
		ctx, cancel := context.WithTimeout(c.ctx, NoReplyTimeout)
		defer cancel()
		attempt.err, attempt.ended = c.fetchToken(ctx, login, attempt, previous), time.Now()
		switch {
		case attempt.err == nil:
			c.update(func(now time.Time) {
				c.core.SignedIn(now)
				s.token.Store(&attempt.token)
			})
		case attempt.token != "":
			s.token.Store(&attempt.token) // etcd has just refused it, but the next call may try it again
		case ctx.Err() != nil:
			attempt.err = fault.Unavailable("the sign-in got no answer")
		}
		close(attempt.done)
	}()
	return attempt, true
}

// fetchToken gets a login and exchanges it for a token, and records both in attempt. previous is the
// sign-in before this one.
func (c *Cluster) fetchToken(ctx context.Context, getLogin LoginFunc, attempt, previous *signIn) error {
	login, err := getLogin(ctx)
	switch {
	case err != nil:
		return &fault.Error{Class: fault.ErrUnavailable, Cause: fmt.Errorf("getting a login: %w", err), Transient: true}
	case login.Token != "" && login.Username+login.Password != "", login.Token == "" && (login.Username == "" || login.Password == ""):
		return &fault.Error{Class: fault.ErrInvalid, Cause: errors.New("a Login has either a Token, or a Username and a Password")}
	}
	attempt.login, attempt.token = login, login.Token
	c.session.usesToken.Store(login.Token != "")
	switch {
	case login.Token != "" && login.Token == previous.token:
		return rpctypes.ErrGRPCInvalidAuthToken
	case login.Token != "":
		return nil
	case login == previous.login && previous.pause > 0:
		attempt.pause = previous.pause
		select {
		case <-time.After(time.Until(previous.ended.Add(previous.pause))):
		case <-ctx.Done():
		}
	}
	var reply pb.AuthenticateResponse
	err = c.invoke(ctx, nil, pb.Auth_Authenticate_FullMethodName, &pb.AuthenticateRequest{Name: login.Username, Password: login.Password}, &reply)
	switch {
	case err == nil, errors.Is(err, rpctypes.ErrAuthNotEnabled):
		attempt.token, attempt.pause = reply.Token, 0
		return nil
	case !fault.IsTransient(err):
		attempt.pause = min(max(2*attempt.pause, firstSignInPause), longestSignInPause)
	}
	return err
}
