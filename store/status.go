package store

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/modrev-kv/modrev/internal/conn"
)

// Status says what a Store is connected to. It holds no secret.
type Status struct {
	ClusterID  uint64 // 0 if no member told it
	Credential Credential
	Members    []MemberStatus // one for each endpoint, or for each address of its name
}

// Credential is the way in which a Store tells etcd who it is.
type Credential string

// The kinds of credential. A password or a token outranks a certificate.
const (
	CredentialNone        Credential = "none"
	CredentialPassword    Credential = "password"
	CredentialToken       Credential = "token"
	CredentialCertificate Credential = "certificate"
)

// Role is a member's part in the cluster.
type Role string

// The roles.
const (
	RoleUnknown  Role = "unknown"
	RoleLeader   Role = "leader"
	RoleFollower Role = "follower"
	RoleLearner  Role = "learner"
)

// MemberStatus describes one endpoint. If the member did not tell its status,
// Err says why, and only Endpoint, Address and Healthy are known.
type MemberStatus struct {
	Endpoint    string
	Address     string // the IP address, if Endpoint's name has several
	Healthy     bool   // it answers promptly and has a quorum
	Err         error  // why it is not healthy, or did not tell its status
	ID          uint64
	Version     string
	Role        Role
	DBSize      int64    // bytes on disk, which is what counts against the quota
	DBSizeInUse int64    // bytes that a defragmentation would leave
	Alarms      []string // the cluster's active alarms, such as "NOSPACE"
}

// Status asks every member how it is, and waits 2 seconds at most, or half the
// time to ctx's deadline. It fails only if ctx has ended or the Store is closed.
func (s *Store) Status(ctx context.Context) (Status, error) {
	reports, err := s.cluster.Reports(ctx)
	if err != nil {
		return Status{}, annotateCall("status", err)
	}
	status := Status{Credential: s.credential()}
	for _, r := range reports {
		status.Members = append(status.Members, memberStatus(r))
		status.ClusterID = cmp.Or(status.ClusterID, r.ClusterID)
	}
	return status, nil
}

func (s *Store) credential() Credential {
	switch cfg := s.cfg; {
	case s.cluster.UsesToken():
		return CredentialToken
	case s.settings.login != nil, cfg.Username != "" && cfg.Password != "":
		return CredentialPassword
	case cfg.TLS != nil && (len(cfg.TLS.Certificates) > 0 || cfg.TLS.GetClientCertificate != nil):
		return CredentialCertificate
	default:
		return CredentialNone
	}
}

func memberStatus(r conn.Report) MemberStatus {
	m := MemberStatus{
		Endpoint: r.Endpoint, Address: r.Address, Healthy: r.Healthy, Err: r.Err, ID: r.Status.GetHeader().GetMemberId(),
		Version: r.Status.GetVersion(), DBSize: r.Status.GetDbSize(), DBSizeInUse: r.Status.GetDbSizeInUse(),
	}
	switch {
	case r.Status == nil:
		m.Role = RoleUnknown
	case r.Status.IsLearner:
		m.Role = RoleLearner
	case r.Status.Leader == m.ID:
		m.Role = RoleLeader
	default:
		m.Role = RoleFollower
	}
	for _, text := range r.Status.GetErrors() {
		// etcd prints an alarm as a protobuf, whose spacing varies.
		if _, alarm, ok := strings.Cut(text, "alarm:"); ok && !slices.Contains(m.Alarms, strings.TrimSpace(alarm)) {
			m.Alarms = append(m.Alarms, strings.TrimSpace(alarm))
		}
	}
	return m
}

// checkVersions refuses a cluster that has a member too old for what the user has asked for.
func (s *Store) checkVersions(ctx context.Context) error {
	needed := conn.Progress
	if s.sharing().Share {
		needed = conn.Nesting
	} else if !s.cfg.RejectOldCluster {
		return nil
	}
	if _, err := s.cluster.Reports(ctx); err != nil { // so that every member has told its version
		return err
	}
	return s.cluster.Require(needed)
}
