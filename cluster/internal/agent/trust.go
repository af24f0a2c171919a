package agent

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"sync"
)

// A PublicKey identifies a driver or an agent for the length of one job.
type PublicKey []byte

// An Identity is a fresh key pair, and the keys of the peers that it accepts.
type Identity struct {
	Key         PublicKey
	certificate tls.Certificate
	trusted     sync.Map
}

// NewIdentity makes an identity that trusts nobody yet.
func NewIdentity() (*Identity, error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, err
	}
	// The certificate only carries the key. It has no dates, so clocks need not agree.
	template := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	return &Identity{Key: PublicKey(public), certificate: tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: private}}, nil
}

// Trust accepts connections to and from the holders of these keys.
func (id *Identity) Trust(keys ...PublicKey) {
	for _, key := range keys {
		id.trusted.Store(string(key), true)
	}
}

var errStranger = errors.New("the peer does not hold a key of this job")

// tls configures either end. The handshake proves that the peer holds the private half of its
// certificate's key, and the trusted set takes the place of names and authorities.
func (id *Identity) tls() *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{id.certificate},
		ClientAuth:             tls.RequireAnyClientCert,
		InsecureSkipVerify:     true,
		SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			key, _ := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
			if _, ok := id.trusted.Load(string(key)); !ok {
				return errStranger
			}
			return nil
		},
	}
}
