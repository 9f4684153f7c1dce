package etcdtest

import (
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

// writeCertificates makes one self-signed certificate, which serves as the CA,
// the servers' and the clients', and returns the clients' configuration.
func writeCertificates(dir string) (*tls.Config, error) {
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
	cfg := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool()}
	cfg.RootCAs.AppendCertsFromPEM(certPEM)
	return cfg, errors.Join(err,
		os.WriteFile(filepath.Join(dir, caFile), certPEM, 0o600),
		os.WriteFile(filepath.Join(dir, certFile), certPEM, 0o600),
		os.WriteFile(filepath.Join(dir, keyFile), keyPEM, 0o600))
}

// TLSFiles returns the PEM files of the CA, and of a client's certificate and
// key, for a program that takes files. They exist only with WithTLS.
func (c *Cluster) TLSFiles() (ca, cert, key string) {
	return filepath.Join(c.dir, caFile), filepath.Join(c.dir, certFile), filepath.Join(c.dir, keyFile)
}
