package etcdtest

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

const caFile, certFile, keyFile = "ca.pem", "cert.pem", "key.pem"

// authority is one self-signed certificate, which serves as the CA's, the
// servers' and the clients'.
type authority struct {
	pair tls.Certificate
	pool *x509.CertPool
}

func writeCertificates(dir string) (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "etcdtest"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage:    x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		// The members' names are how clientv3 knows their sockets.
		DNSNames: []string{"localhost", "m0", "m1", "m2", "m3", "m4", "m5", "m6"},
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	a := &authority{pair: pair, pool: x509.NewCertPool()}
	a.pool.AppendCertsFromPEM(certPEM)
	return a, errors.Join(err,
		os.WriteFile(filepath.Join(dir, caFile), certPEM, 0o600),
		os.WriteFile(filepath.Join(dir, certFile), certPEM, 0o600),
		os.WriteFile(filepath.Join(dir, keyFile), keyPEM, 0o600))
}

// intercept ends a client's TLS and begins another to the member, so that a
// Link can read the traffic. The member sees a certificate with the client's
// subject, and so the same user.
func (a *authority) intercept(client, member net.Conn) (_, _ net.Conn, err error) {
	front := tls.Server(client, &tls.Config{
		Certificates: []tls.Certificate{a.pair}, NextProtos: []string{"h2", "http/1.1"},
		ClientCAs: a.pool, ClientAuth: tls.RequireAndVerifyClientCert,
	})
	if err := front.Handshake(); err != nil {
		return nil, nil, err
	}
	state := front.ConnectionState()
	template := &x509.Certificate{
		Subject: state.PeerCertificates[0].Subject, NotBefore: a.pair.Leaf.NotBefore, NotAfter: a.pair.Leaf.NotAfter,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, a.pair.Leaf, a.pair.Leaf.PublicKey, a.pair.PrivateKey)
	if err != nil {
		return nil, nil, err
	}
	return front, tls.Client(member, &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certDER}, PrivateKey: a.pair.PrivateKey}},
		RootCAs:      a.pool, ServerName: "localhost", NextProtos: []string{cmp.Or(state.NegotiatedProtocol, "http/1.1")},
	}), nil
}

// TLSFiles returns the PEM files of the CA, and of a client's certificate and
// key, for a program that takes files. They exist only with WithTLS.
func (c *Cluster) TLSFiles() (ca, cert, key string) {
	return filepath.Join(c.dir, caFile), filepath.Join(c.dir, certFile), filepath.Join(c.dir, keyFile)
}
