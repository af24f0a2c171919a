package transport

import (
	"cmp"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"os/user"
	"strconv"
	"sync/atomic"
)

// A Refusal is the reason why one launcher does not accept another.
type Refusal byte

const accepted Refusal = 0

// The reasons for refusing a launcher.
const (
	ErrOtherJob Refusal = 1 + iota
	ErrOtherUser
	ErrOtherSecret
	ErrOtherProgram
	ErrOtherRelease
)

func (r Refusal) Error() string {
	switch r {
	case ErrOtherUser:
		return "the launcher there belongs to another user"
	case ErrOtherSecret:
		return "the launcher there has another secret"
	case ErrOtherProgram:
		return "the launcher there runs another command, or is in another Slurm job"
	case ErrOtherRelease:
		return "the launcher there is from another release of Lockstep"
	}
	return "the launcher there belongs to another job"
}

// An Identity is what a launcher shows to other launchers, and what it expects them to show.
type Identity struct {
	config   *tls.Config
	program  string
	uid      int
	userName string // compared between nodes, because one user's uid can differ from node to node
	secret   secret

	// secretRequired is set once all nodes are known to have the secret. From then on, a launcher
	// on another machine is no longer accepted for its user's name alone.
	secretRequired atomic.Bool
}

// NewIdentity returns the current user's identity in a job. The version is that of the protocol
// which the caller speaks over the connection.
func NewIdentity(version int, jobID, program string) *Identity {
	id := &Identity{
		config:   tlsConfig(version, jobID),
		program:  program,
		uid:      os.Getuid(),
		userName: strconv.Itoa(os.Getuid()),
		secret:   loadSecret(),
	}
	if account, err := user.Current(); err == nil {
		id.userName = account.Username
	}
	id.secretRequired.Store(id.secret.onNetworkFileSystem)
	return id
}

// RequireSecret makes the identity refuse every launcher on another machine that lacks this user's secret.
func (id *Identity) RequireSecret() { id.secretRequired.Store(true) }

// tlsConfig derives a key pair from the version and the job's id, and accepts only peers that have
// the same key. The certificate's subject states the version, so that a peer from another release
// can be told apart from a peer in another job.
func tlsConfig(version int, jobID string) *tls.Config {
	subject := "lockstep launchers " + strconv.Itoa(version)
	seed := sha256.Sum256([]byte(subject + "\x00" + jobID))
	key := ed25519.NewKeyFromSeed(seed[:])
	template := &x509.Certificate{Subject: pkix.Name{CommonName: subject}}
	certificate, _ := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key) // It cannot fail with a valid key.
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:             tls.RequireAnyClientCert,
		InsecureSkipVerify:     true, // VerifyConnection checks the key, in place of host names and authorities.
		SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			switch theirs := state.PeerCertificates[0]; {
			case key.Public().(ed25519.PublicKey).Equal(theirs.PublicKey):
				return nil
			case theirs.PublicKeyAlgorithm == x509.Ed25519 && theirs.Subject.CommonName != subject:
				return ErrOtherRelease
			}
			return ErrOtherJob
		},
	}
}

type digest [sha256.Size]byte

// credentials are digests that are valid for only one end of one connection. A peer can compare them
// with the values that it has itself, but it can neither recover the values nor replay the digests.
type credentials struct{ Secret, User, Program digest }

// credentials returns what a launcher with this identity shows at the server's or the client's end.
func (id *Identity) credentials(conn *tls.Conn, ofServer bool) (credentials, error) {
	state := conn.ConnectionState()
	session, err := state.ExportKeyingMaterial("lockstep credentials", strconv.AppendBool(nil, ofServer), sha256.Size)
	sign := func(value string) digest {
		mac := hmac.New(sha256.New, []byte(value))
		mac.Write(session)
		return digest(mac.Sum(nil))
	}
	return credentials{sign(id.secret.value), sign(id.userName), sign(id.program)}, err
}

// A peer is what a launcher has found out about the other end of a connection.
type peer struct {
	sameSecret, sameUserName, sameProgram bool

	loopback bool // whether the peer's address is a loopback address
	local    bool // whether the peer's socket is on this machine
	uid      int  // the owner of a local peer's socket, according to the kernel
}

// decide accepts or refuses a peer. It asks for the strongest evidence of the peer's user that a
// launcher of the same job could give.
func (id *Identity) decide(p peer) Refusal {
	switch {
	case id.secret.fromEnvironment && !p.sameSecret:
		return ErrOtherSecret
	case p.sameSecret:
	case p.local && p.uid != id.uid, !p.local && !p.sameUserName:
		return ErrOtherUser
	case !p.local && (p.loopback || id.secretRequired.Load()):
		return ErrOtherSecret
	}
	if !p.sameProgram {
		return ErrOtherProgram
	}
	return accepted
}

// authenticate exchanges credentials with the peer, and then decisions. So either end can refuse the
// other, and both ends learn the reason.
func (id *Identity) authenticate(conn *tls.Conn, isServer bool) (p peer, err error) {
	own, ownErr := id.credentials(conn, isServer)
	expected, err := id.credentials(conn, !isServer)
	if err = errors.Join(ownErr, err); err != nil {
		return p, err
	}
	shown, err := exchange(conn, own)
	if err != nil {
		return p, err
	}
	p.sameSecret = hmac.Equal(shown.Secret[:], expected.Secret[:])
	p.sameUserName, p.sameProgram = shown.User == expected.User, shown.Program == expected.Program
	ownAddress, peerAddress := conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()
	p.loopback = peerAddress.Addr().IsLoopback()
	p.uid, p.local = socketOwner(peerAddress, ownAddress)

	ownDecision := id.decide(p)
	peerDecision, err := exchange(conn, ownDecision)
	if refusal := cmp.Or(ownDecision, peerDecision); refusal != accepted {
		return p, refusal
	}
	return p, err
}

// exchange sends a value of a fixed size, and returns the value that the peer has sent.
func exchange[T any](conn net.Conn, own T) (theirs T, err error) {
	if err = binary.Write(conn, binary.BigEndian, own); err == nil {
		err = binary.Read(conn, binary.BigEndian, &theirs)
	}
	return theirs, err
}
