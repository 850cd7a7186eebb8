// Package crilog writes, rotates and reads container logs in the CRI format: one
// entry a line, as in
//
//	2026-01-02T15:04:05.000000000Z stdout F hello
//
// The tag F ends a line of the container's, and P says that more of it follows.
// The writer and its readers share nothing but the files, so they may live in
// different processes.
//
// The reader in k8s.io/cri-client does not fit: it needs a CRI runtime to follow a log, and it
// does not read the files that were rotated before it began.
package crilog

import (
	"bytes"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	timeLayout = "2006-01-02T15:04:05.000000000Z07:00"
	// maxText is the most of a container's line that one entry holds.
	maxText = 16 << 10
	// entryOverhead is what a written entry adds to its text.
	entryOverhead = len("2026-01-02T15:04:05.000000000Z stdout F \n")
	// blockSize is how much is read at once; it holds any entry that Writer makes.
	blockSize = 64 << 10
)

// streams gives each stream an index, for state that is kept per stream.
func streams() [2]provider.LogStream {
	return [2]provider.LogStream{provider.Stdout, provider.Stderr}
}

// logEntry is one line of a log file.
type logEntry struct {
	time    time.Time
	stream  int // index into streams
	partial bool
	text    []byte
}

func appendEntry(dst, stamp []byte, stream provider.LogStream, partial bool, text []byte) []byte {
	tag := " F "
	if partial {
		tag = " P "
	}
	dst = append(dst, stamp...)
	dst = append(dst, ' ')
	dst = append(dst, stream...)
	dst = append(dst, tag...)
	dst = append(dst, text...)
	return append(dst, '\n')
}

// parseEntry parses an entry without its newline. The result's text points into line.
func parseEntry(line []byte) (r logEntry, ok bool) {
	space := []byte{' '}
	stamp, rest, _ := bytes.Cut(line, space)
	stream, rest, _ := bytes.Cut(rest, space)
	tag, text, found := bytes.Cut(rest, space)
	if !found || r.time.UnmarshalText(stamp) != nil {
		return logEntry{}, false
	}
	if string(tag) != "F" && string(tag) != "P" {
		return logEntry{}, false
	}
	r.partial, r.text = string(tag) == "P", text
	for i, name := range streams() {
		if string(stream) == string(name) {
			r.stream = i
			return r, true
		}
	}
	return logEntry{}, false
}
