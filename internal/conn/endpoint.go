package conn

import (
	"net"
	"net/url"
	"path"
	"strconv"
	"strings"
	"unicode"

	"github.com/modrev-kv/modrev/internal/fault"
)

// endpoint is one entry of Config.Endpoints, understood.
type endpoint struct {
	name       string // tidied, in a form that clientv3 accepts too
	target     string // for grpc.NewClient
	socket     string // the file name of a unix socket
	host, port string // empty for a socket
	secure     bool
}

// parseEndpoint follows clientv3: https and unixs always use TLS, http never
// does, and the rest do if the Config has TLS.
func parseEndpoint(text string, haveTLS bool) (endpoint, error) {
	text = strings.TrimSpace(text)
	scheme, rest, _ := strings.Cut(text, ":")
	scheme = strings.ToLower(scheme)
	if scheme == "unix" || scheme == "unixs" {
		file := strings.TrimRightFunc(strings.TrimPrefix(rest, "//"), func(r rune) bool { return r == '/' || unicode.IsSpace(r) })
		if file == "" {
			return endpoint{}, fault.Invalid("endpoint %q names no socket", text)
		}
		return endpoint{
			name:   scheme + "://" + file,
			target: "passthrough:///" + url.PathEscape("unix:"+file),
			socket: path.Base(file),
			secure: haveTLS || scheme == "unixs",
		}, nil
	}
	if strings.Contains(text, "@") {
		// Not quoted: it may hold a password.
		return endpoint{}, fault.Invalid("an endpoint holds a user name; use Config.Username and Config.Password")
	}
	address, hasScheme := strings.CutPrefix(rest, "//")
	switch {
	case !hasScheme:
		scheme, address = "", text
	case scheme != "http" && scheme != "https":
		return endpoint{}, fault.Invalid("endpoint %q: the scheme must be http, https, unix or unixs", text)
	}
	address = strings.TrimRight(address, "/")
	if problem := addressProblem(address); problem != "" {
		return endpoint{}, fault.Invalid("endpoint %q %s", text, problem)
	}
	e := endpoint{name: address, target: "passthrough:///" + url.PathEscape(address), secure: haveTLS}
	e.host, e.port, _ = net.SplitHostPort(address) // it has been checked
	if hasScheme {
		e.name, e.secure = scheme+"://"+address, scheme == "https"
	}
	return e, nil
}

func addressProblem(address string) string {
	switch {
	case address == "":
		return "is empty"
	case strings.ContainsAny(address, ",; \t\r\n"):
		return "holds a separator; give each address its own entry"
	case strings.ContainsAny(address, "/?#"):
		return "has a path; want host:port"
	}
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		return "is not host:port (etcd's usual port is 2379)"
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "has a port that is not a number from 1 to 65535"
	}
	return ""
}
