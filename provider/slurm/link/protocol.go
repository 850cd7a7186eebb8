// Package link is the connection between the agent and one job, which the job dials.
//
// It is SSH with no shell. Both ends sign with keys that they derive from the job's
// spool.Manifest.Key, so a job can speak for no pod but its own. Either end may then make calls:
//
//  1. The caller opens a channel whose type names the call. An unknown type is refused, and
//     the link goes on, so a later version can try what an earlier one lacks.
//  2. It writes the request: four bytes of length, then JSON.
//  3. The channel carries the call's input and output, with flow control of its own.
//  4. The other end sends a result, and closes the channel. A channel that closes with no
//     result was cancelled or cut off.
//
// A job outlives upgrades of the agent, so the names in this file never change.
package link

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

// The agent's calls.
const (
	callManifest = "manifest"
	callLogs     = "logs"
	callExec     = "exec"
	callAttach   = "attach"
	callDial     = "dial"
	callStats    = "stats"
	callDialPod  = "dial-pod"
)

// The job's calls.
const (
	callReport     = "report"
	callRefresh    = "refresh"
	callDialExport = "dial-export"
)

// Notices are SSH requests within a call's channel. An unknown one is skipped.
const (
	// noticeEnd precedes the end of the data, because SSH shows a lost connection as an end too.
	noticeEnd = "end"
	// noticeConnected says that a dial has reached its port.
	noticeConnected = "connected"
	noticeResize    = "resize"
	noticeResult    = "result"
	// noticeRead says how many bytes of a [Conn] have been read in all.
	noticeRead = "read"
)

const requestKeepAlive = "keepalive"

const (
	// maxRequestSize holds the longest command that the kubelet API takes.
	maxRequestSize       = 4 << 20
	maxExportRequestSize = 1 << 10
	maxStatsSize         = 1 << 20
	// maxErrorSize keeps a result within one SSH packet, even with every byte escaped.
	maxErrorSize = 8 << 10
)

// ErrBroken is wrapped by the error of a call whose outcome is unknown, as the link ended first.
var ErrBroken = errors.New("the connection between the agent and the pod's job was lost")

type emptyRequest struct{}

type logsRequest struct {
	Container string              `json:"container"`
	Options   provider.LogOptions `json:"options"`
}

// commandRequest is an exec's or, with no Command, an attach's.
type commandRequest struct {
	Container string `json:"container"`
	// Command is not text, because JSON would alter a word that is not UTF-8.
	Command [][]byte `json:"command,omitempty"`
	Stdin   bool     `json:"stdin,omitempty"`
	Stdout  bool     `json:"stdout,omitempty"`
	Stderr  bool     `json:"stderr,omitempty"`
	TTY     bool     `json:"tty,omitempty"`
}

type dialRequest struct {
	Port int32 `json:"port"`
}

// exportRequest names no pod: that is the link's.
type exportRequest struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Port      int32  `json:"port"`
}

// result ends a call. It is empty for a success.
type result struct {
	Failed  bool   `json:"failed,omitempty"`
	Message string `json:"message,omitempty"`
	// Kind is a key of errorKinds.
	Kind     string `json:"kind,omitempty"`
	ExitCode *int   `json:"exitCode,omitempty"`
}

// errorKinds are the errors that errors.Is finds on the other end too.
func errorKinds() map[string]error {
	return map[string]error{
		"NotFound":     provider.ErrNotFound,
		"NotStarted":   provider.ErrNotStarted,
		"NotRunning":   provider.ErrNotRunning,
		"LogRemoved":   provider.ErrLogRemoved,
		"ExecNotBegun": provider.ErrExecNotBegun,
		"Unread":       provider.ErrUnread,
		"Unreachable":  provider.ErrUnreachable,
		"Unsupported":  errors.ErrUnsupported,
	}
}

func resultOf(err error) result {
	if err == nil {
		return result{}
	}
	message := err.Error()
	r := result{Failed: true, Message: strings.ToValidUTF8(message[:min(len(message), maxErrorSize)], "?")}
	if exit, ok := errors.AsType[*provider.ExitError](err); ok {
		r.ExitCode = &exit.Code
	}
	for kind, known := range errorKinds() {
		if errors.Is(err, known) {
			r.Kind = kind
		}
	}
	return r
}

func (r result) err() error {
	switch {
	case !r.Failed:
		return nil
	case r.ExitCode != nil:
		return &remoteError{r.Message, &provider.ExitError{Code: *r.ExitCode}}
	}
	return &remoteError{r.Message, errorKinds()[r.Kind]}
}

// remoteError has the other end's words.
type remoteError struct {
	message string
	cause   error
}

func (e *remoteError) Error() string { return e.message }
func (e *remoteError) Unwrap() error { return e.cause }

func encodeMessage[T any](message T, limit int) ([]byte, error) {
	data, err := json.Marshal(message)
	if err != nil {
		return nil, err
	}
	if len(data) > limit {
		return nil, tooLarge(int64(len(data)), limit)
	}
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...), nil
}

func writeMessage[T any](w io.Writer, message T, limit int) error {
	data, err := encodeMessage(message, limit)
	if err == nil {
		_, err = w.Write(data)
	}
	return err
}

func readMessage[T any](r io.Reader, limit int) (*T, error) {
	var size uint32
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if int64(size) > int64(limit) {
		return nil, tooLarge(int64(size), limit)
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(r, data); err != nil {
		return nil, err
	}
	message := new(T)
	// The decoder's error is left out, as it may quote a Secret.
	if json.Unmarshal(data, message) != nil {
		return nil, errors.New("a message on the link is malformed")
	}
	return message, nil
}

func tooLarge(size int64, limit int) error {
	return fmt.Errorf("a message of %d bytes is too large for the link, which takes %d", size, limit)
}
