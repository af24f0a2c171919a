package meeting

import (
	"cmp"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"os/user"
	"strconv"
	"sync/atomic"
)

// A Refusal is why one launcher does not accept another. Both ends learn it.
type Refusal byte

const accepted Refusal = 0

// The refusals.
const (
	ErrOtherJob Refusal = 1 + iota
	ErrOtherUser
	ErrOtherSecret
	ErrOtherProgram
)

func (r Refusal) Error() string {
	switch r {
	case ErrOtherUser:
		return "the launcher there belongs to another user"
	case ErrOtherSecret:
		return "the launcher there has another secret"
	case ErrOtherProgram:
		return "the launcher there runs another command, or is in another Slurm job"
	}
	return "the launcher there belongs to another job"
}

// An Identity is what a launcher shows to other launchers, and expects of them.
type Identity struct {
	config  *tls.Config
	program string
	uid     int
	user    string // by name if possible, since one user's number can differ between nodes
	secret  secret

	// secretShared says that all nodes are known to have the secret, so that a name is not enough.
	secretShared atomic.Bool
}

// NewIdentity returns this user's identity in the job with the given id and program.
func NewIdentity(id, program string) *Identity {
	self := &Identity{config: tlsConfig(id), program: program, uid: os.Getuid(), user: strconv.Itoa(os.Getuid()), secret: loadSecret()}
	if account, err := user.Current(); err == nil {
		self.user = account.Username
	}
	self.secretShared.Store(self.secret.onNetwork)
	return self
}

// RequireSecret refuses from now on any launcher on another machine that lacks this user's secret.
func (id *Identity) RequireSecret() { id.secretShared.Store(true) }

// tlsConfig derives one key pair from the job's id, and accepts no other.
func tlsConfig(id string) *tls.Config {
	seed := sha256.Sum256([]byte("lockstep launchers 2\x00" + id))
	private := ed25519.NewKeyFromSeed(seed[:])
	template := new(x509.Certificate)
	certificate, _ := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private) // of a valid key
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		ClientAuth:             tls.RequireAnyClientCert,
		InsecureSkipVerify:     true, // the key takes the place of names and authorities
		SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !private.Public().(ed25519.PublicKey).Equal(state.PeerCertificates[0].PublicKey) {
				return ErrOtherJob
			}
			return nil
		},
	}
}

type digest [sha256.Size]byte

// credentials are digests that are valid for one end of one connection. A peer can compare them
// with the values that it has, but can neither read nor replay them.
type credentials struct{ Secret, User, Program digest }

func (id *Identity) credentials(conn *tls.Conn, ofHost bool) (credentials, error) {
	state := conn.ConnectionState()
	session, err := state.ExportKeyingMaterial("lockstep credentials", strconv.AppendBool(nil, ofHost), sha256.Size)
	sign := func(value string) digest {
		mac := hmac.New(sha256.New, []byte(value))
		mac.Write(session)
		return digest(mac.Sum(nil))
	}
	return credentials{sign(id.secret.value), sign(id.user), sign(id.program)}, err
}

// A peer is what is known of the other end of a connection.
type peer struct {
	sameSecret, sameName, sameProgram bool

	loopback bool
	local    bool // its socket is on this machine, and the kernel says that uid owns it
	uid      int
}

// judge decides by the strongest evidence of the peer's user that can be expected.
func (id *Identity) judge(p peer) Refusal {
	switch {
	case id.secret.given && !p.sameSecret:
		return ErrOtherSecret
	case p.sameSecret:
	case p.local && p.uid != id.uid, !p.local && !p.sameName:
		return ErrOtherUser
	case !p.local && (p.loopback || id.secretShared.Load()):
		return ErrOtherSecret
	}
	if !p.sameProgram {
		return ErrOtherProgram
	}
	return accepted
}

// authenticate exchanges credentials and then decisions, so that either end can refuse the other.
func (id *Identity) authenticate(conn *tls.Conn, isHost bool) (p peer, err error) {
	own, ownErr := id.credentials(conn, isHost)
	expected, err := id.credentials(conn, !isHost)
	if err = errors.Join(ownErr, err); err != nil {
		return p, err
	}
	shown, err := exchange(conn, own)
	if err != nil {
		return p, err
	}
	p.sameSecret = hmac.Equal(shown.Secret[:], expected.Secret[:])
	p.sameName, p.sameProgram = shown.User == expected.User, shown.Program == expected.Program
	here, there := conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()
	p.loopback = there.Addr().IsLoopback()
	p.uid, p.local = socketOwner(there, here)

	decision := id.judge(p)
	answer, err := exchange(conn, decision)
	if refusal := cmp.Or(decision, answer); refusal != accepted {
		return p, refusal
	}
	return p, err
}

// exchange sends a value of a fixed size, and returns the peer's.
func exchange[T any](conn net.Conn, own T) (theirs T, err error) {
	if err = binary.Write(conn, binary.BigEndian, own); err == nil {
		err = binary.Read(conn, binary.BigEndian, &theirs)
	}
	return theirs, err
}
