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
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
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

// Limits bounds a log on disk. A field that is zero sets no bound.
type Limits struct {
	// MaxSize is in bytes, per file. Only a file of one block can be larger.
	MaxSize int64
	// MaxFiles counts the live file too. At least two are kept: with one, a reader
	// could not tell a rotation from a log that does not exist.
	MaxFiles int
}

// Writer appends one container's output to its log. It is safe for concurrent
// use, but a log must have one Writer at a time.
type Writer struct {
	path   string
	limits Limits

	mu         sync.Mutex
	file       *os.File // nil after a failure, until the next write opens it again
	size       int64
	unfinished [2][]byte
	closed     bool
}

// OpenWriter opens the log for appending, and makes it and its directories if need
// be. An entry that an earlier writer left half written is dropped.
func OpenWriter(path string, limits Limits) (*Writer, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	w := &Writer{path: path, limits: limits}
	if err := w.open(); err != nil {
		return nil, err
	}
	return w, nil
}

// Write logs a chunk of raw output. The end of a line that the chunk leaves
// unfinished is held back. After an error the part of the chunk that did not fit
// is lost, and later writes may succeed.
func (w *Writer) Write(stream provider.LogStream, p []byte) error {
	known := streams()
	index := slices.Index(known[:], stream)
	if index < 0 {
		return fmt.Errorf("log %s: unknown stream %q", w.path, stream)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return fmt.Errorf("log %s: %w", w.path, os.ErrClosed)
	}

	if held := w.unfinished[index]; held != nil {
		p = append(held, p...)
		if len(p) <= maxText && bytes.IndexByte(p[len(held):], '\n') < 0 {
			w.unfinished[index] = p
			return nil
		}
	}
	var err error
	rest := encode(stream, p, func(entries []byte) {
		if err == nil {
			err = w.append(entries)
		}
	})
	w.unfinished[index] = append([]byte(nil), rest...)
	return err
}

// Close logs what is held back, and syncs the file.
func (w *Writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil
	}
	w.closed = true

	var entries []byte
	for i, stream := range streams() {
		if len(w.unfinished[i]) > 0 {
			entries = appendEntry(entries, stampNow(), stream, true, w.unfinished[i])
		}
		w.unfinished[i] = nil
	}
	err := w.append(entries)
	if w.file == nil {
		return err
	}
	return errors.Join(err, w.file.Sync(), w.file.Close())
}

// encode turns output into entries, and returns an unfinished line that fits in one. It emits them
// a block at a time, because short lines grow up to forty times.
func encode(stream provider.LogStream, p []byte, emit func(entries []byte)) (rest []byte) {
	count := bytes.Count(p, []byte{'\n'}) + len(p)/maxText
	if count == 0 {
		return p
	}
	entries := make([]byte, 0, min(len(p)+count*entryOverhead, blockSize))
	stamp := stampNow()
	for {
		end := bytes.IndexByte(p[:min(len(p), maxText+1)], '\n')
		partial, next := end < 0, end+1
		if partial && len(p) <= maxText {
			emit(entries)
			return p
		} else if partial {
			end, next = maxText, maxText
		}
		if len(entries)+end+entryOverhead > blockSize {
			emit(entries)
			entries = entries[:0]
		}
		entries = appendEntry(entries, stamp, stream, partial, p[:end])
		p = p[next:]
	}
}

func stampNow() []byte { return time.Now().UTC().AppendFormat(nil, timeLayout) }

func (w *Writer) append(entries []byte) error {
	if len(entries) == 0 {
		return nil
	}
	if w.file == nil {
		if err := w.open(); err != nil {
			return err
		}
	}
	if w.limits.MaxSize > 0 && w.size > 0 && w.size+int64(len(entries)) > w.limits.MaxSize {
		if err := w.rotate(); err != nil {
			return err
		}
	}
	n, err := w.file.Write(entries)
	if err == nil {
		w.size += int64(n)
		return nil
	}
	// Only the torn entry is dropped, because a follower may have read the whole ones.
	if dropErr := w.dropTornEntry(); dropErr != nil {
		return errors.Join(err, dropErr, w.closeFile())
	}
	return err
}

func (w *Writer) open() (err error) {
	if w.file, err = os.OpenFile(w.path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o640); err != nil {
		return err
	}
	if err := w.dropTornEntry(); err != nil {
		return errors.Join(err, w.closeFile())
	}
	return nil
}

func (w *Writer) closeFile() error {
	file := w.file
	w.file = nil
	return file.Close()
}

func (w *Writer) dropTornEntry() error {
	info, err := w.file.Stat()
	if err != nil {
		return err
	}
	if w.size, err = lastEntryEnd(w.file, info.Size()); err != nil || w.size == info.Size() {
		return err
	}
	return w.file.Truncate(w.size)
}

// rotate never writes to a file again once it is renamed, and makes the new file
// before it removes any, so that a reader always finds one.
func (w *Writer) rotate() error {
	older, err := rotations(w.path)
	if err != nil {
		return err
	}
	name := nextRotation(w.path, older)
	if err := ignoreMissing(os.Rename(w.path, name)); err != nil {
		return err
	}
	if err := errors.Join(w.closeFile(), w.open()); err != nil {
		return err
	}
	older = append(older, name)
	if excess := len(older) + 1 - max(w.limits.MaxFiles, 2); w.limits.MaxFiles > 0 && excess > 0 {
		return removeInOrder(older[:excess])
	}
	return nil
}
