package link

import (
	"bufio"
	"bytes"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	// greetingPrefix and spool.Version begin each end's SSH version line.
	greetingPrefix  = "SSH-2.0-vkubelet_"
	maxGreetingSize = 255

	handshakeTimeout = 20 * time.Second
	// minKeySize keeps a key that was left empty from opening the link to everyone.
	minKeySize = 16
)

// credentials are what both ends derive from a job's key.
type credentials struct {
	uid        types.UID
	key        []byte
	agent, job ssh.Signer
}

func derive(key []byte, uid types.UID, purpose string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte("vkubelet link " + purpose + " " + string(uid)))
	return mac.Sum(nil)
}

// ticket goes in the job's greeting, so that a stranger is turned away before any costly
// cryptography. It travels in the clear, and admits to the handshake only.
func ticket(key []byte, uid types.UID) string {
	return hex.EncodeToString(derive(key, uid, "ticket")[:16])
}

func newCredentials(uid types.UID, key []byte) (credentials, error) {
	if len(key) < minKeySize {
		return credentials{}, fmt.Errorf("the job's key has %d bytes, and needs %d", len(key), minKeySize)
	}
	agent, agentErr := ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(derive(key, uid, "agent")))
	job, jobErr := ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(derive(key, uid, "job")))
	return credentials{uid: uid, key: key, agent: agent, job: job}, errors.Join(agentErr, jobErr)
}

// algorithms are named, so that no other is exposed and a change of the library's defaults strands no job.
func algorithms() ssh.Config {
	return ssh.Config{
		KeyExchanges: []string{ssh.KeyExchangeCurve25519, ssh.KeyExchangeECDHP256},
		Ciphers:      []string{ssh.CipherAES128GCM, ssh.CipherAES256GCM},
	}
}

func agentGreeting() string { return fmt.Sprint(greetingPrefix, spool.Version) }

func (c credentials) jobGreeting() string {
	return fmt.Sprintf("%s %s %s", agentGreeting(), c.uid, ticket(c.key, c.uid))
}

// handshakeAsJob closes conn if it fails.
func (c credentials) handshakeAsJob(conn net.Conn) (*session, error) {
	watched := &watchedConn{Conn: conn, reader: conn}
	secured, calls, requests, err := ssh.NewClientConn(watched, "", &ssh.ClientConfig{
		Config:            algorithms(),
		ClientVersion:     c.jobGreeting(),
		User:              string(c.uid),
		Auth:              []ssh.AuthMethod{ssh.PublicKeys(c.job)},
		HostKeyCallback:   ssh.FixedHostKey(c.agent.PublicKey()),
		HostKeyAlgorithms: []string{ssh.KeyAlgoED25519},
	})
	if err != nil {
		return nil, err
	}
	return newSession(secured, calls, requests), nil
}

// readGreeting returns the credentials of the job that conn claims to be, and conn with the greeting put back.
func readGreeting(conn net.Conn, keyOf func(types.UID) []byte) (credentials, net.Conn, error) {
	buffered := bufio.NewReaderSize(conn, maxGreetingSize)
	line, err := buffered.ReadSlice('\n')
	if err != nil {
		return credentials{}, nil, fmt.Errorf("no greeting: %w", err)
	}
	// A later version may add words.
	words := strings.Fields(string(line))
	if len(words) < 3 || !strings.HasPrefix(words[0], greetingPrefix) {
		return credentials{}, nil, errors.New("the greeting is not a job's")
	}
	uid := types.UID(words[1])
	key := keyOf(uid)
	if key == nil || !hmac.Equal([]byte(words[2]), []byte(ticket(key, uid))) {
		return credentials{}, nil, fmt.Errorf("no pod %q with that key is on this node", uid)
	}
	c, err := newCredentials(uid, key)
	return c, &watchedConn{Conn: conn, reader: io.MultiReader(bytes.NewReader(bytes.Clone(line)), buffered)}, err
}

// handshakeAsAgent closes conn if it fails.
func (c credentials) handshakeAsAgent(conn net.Conn) (*session, error) {
	config := &ssh.ServerConfig{
		Config:                  algorithms(),
		ServerVersion:           agentGreeting(),
		MaxAuthTries:            2,
		PublicKeyAuthAlgorithms: []string{ssh.KeyAlgoED25519},
		PublicKeyCallback: func(_ ssh.ConnMetadata, offered ssh.PublicKey) (*ssh.Permissions, error) {
			if !bytes.Equal(offered.Marshal(), c.job.PublicKey().Marshal()) {
				return nil, errors.New("the key is not the job's")
			}
			return &ssh.Permissions{}, nil
		},
	}
	config.AddHostKey(c.agent)
	secured, calls, requests, err := ssh.NewServerConn(conn, config)
	if err != nil {
		return nil, err
	}
	return newSession(secured, calls, requests), nil
}
