package crilog

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// Read writes the lines that opts selects to w, from all of the log's files. It ignores
// opts.Previous, because the caller picks the path. A log that does not exist is
// provider.ErrNotFound. Damaged entries are skipped.
//
// With Follow, Read continues until ended is closed and everything is read. Close ended only after
// the Writer. A follower that falls behind the oldest file kept continues with that file.
func Read(ctx context.Context, path string, opts provider.LogOptions, ended <-chan struct{}, w io.Writer) error {
	return new(Followers).Read(ctx, path, opts, ended, w)
}

// Read is like the function Read, but shares one watcher among all the callers that follow a log.
func (f *Followers) Read(ctx context.Context, path string, opts provider.LogOptions, ended <-chan struct{}, w io.Writer) error {
	return f.read(ctx, path, opts, ended, w, nil)
}

// read takes a nil shared for a log of this host's.
func (f *Followers) read(ctx context.Context, path string, opts provider.LogOptions, ended <-chan struct{}, w io.Writer, shared *sharedLog) error {
	segments, err := openSegments(ctx, path)
	if err != nil {
		return err
	}
	if len(segments) == 0 {
		return fmt.Errorf("log %s: %w", path, provider.ErrNotFound)
	}
	out := &printer{w: w, opts: opts, bytesLeft: cmp.Or(max(opts.LimitBytes, 0), math.MaxInt64)}
	r := logReader{path: path, segments: segments, block: make([]byte, blockSize), out: out, shared: shared}
	defer func() { closeSegments(r.segments) }()

	if opts.TailLines != nil {
		if r.start, err = findTail(ctx, segments, *opts.TailLines, opts.Stream); err != nil {
			return err
		}
	}
	from := min(r.start[0], r.start[1])
	if !opts.Since.IsZero() {
		if from, err = skipOlder(segments, from, opts.Since, r.block); err != nil {
			return err
		}
	}
	r.seek(from)
	err = r.drain(ctx, false)
	if err == nil && opts.Follow {
		err = r.follow(ctx, f, ended)
	}
	if errors.Is(err, errLimitReached) {
		return nil
	}
	return err
}

// logReader moves forward through a log, a whole entry at a time.
type logReader struct {
	path string
	// segments starts with the file being read, and is never empty.
	segments []*segment
	// base is the position in the log of that file, and offset the place in it.
	base, offset int64
	// start is the position of the first entry wanted, per stream.
	start  [2]int64
	block  []byte
	out    *printer
	shared *sharedLog
}

func (r *logReader) seek(position int64) {
	for len(r.segments) > 1 && position >= r.base+r.segments[0].end {
		r.offset = r.segments[0].end
		r.nextSegment()
	}
	r.offset = position - r.base
}

func (r *logReader) nextSegment() {
	closeSegments(r.segments[:1])
	r.segments = r.segments[1:]
	r.base += r.offset
	r.offset = 0
}

// drain prints the open segments as they were when opened or, with growth, as they are now.
func (r *logReader) drain(ctx context.Context, growth bool) error {
	for {
		end := r.segments[0].end
		if growth {
			end = math.MaxInt64
		}
		if err := r.printUpTo(ctx, end); err != nil || len(r.segments) == 1 {
			return err
		}
		r.nextSegment()
	}
}

// printUpTo starts every read at an entry's start, and so never joins the half of
// an entry that the writer later dropped to what it wrote in its place.
func (r *logReader) printUpTo(ctx context.Context, end int64) error {
	for r.offset < end {
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := r.readBlock(ctx, r.block[:min(blockSize, end-r.offset)])
		if errors.Is(err, syscall.ESTALE) {
			return nil // On NFS, a file that another host has pruned is gone even while it is open.
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		whole := r.block[:bytes.LastIndexByte(r.block[:n], '\n')+1]
		if len(whole) == 0 {
			if n < blockSize {
				return nil
			}
			r.offset += blockSize // too long to be an entry
		}
		for line := range bytes.Lines(whole) {
			if entry, ok := parseEntry(line[:len(line)-1]); ok && r.base+r.offset >= r.start[entry.stream] {
				r.out.add(entry)
			}
			r.offset += int64(len(line))
		}
		if err := r.out.flush(); err != nil {
			return err
		}
	}
	return nil
}

func (r *logReader) readBlock(ctx context.Context, block []byte) (int, error) {
	if r.shared != nil {
		return r.shared.readAt(ctx, r.segments[0], block, r.offset)
	}
	return r.segments[0].file.ReadAt(block, r.offset)
}

// pollPeriod is the delay of a follower that gets no notification: the user may have used up
// their watchers, and none tells of another host's writes to a shared file system.
const pollPeriod = time.Second

func (r *logReader) follow(ctx context.Context, followers *Followers, ended <-chan struct{}) error {
	changed, watched, leave := followers.join(filepath.Dir(r.path))
	defer leave()
	var poll <-chan time.Time
	if !watched || r.shared != nil {
		poll = time.Tick(pollPeriod)
	}
	for {
		if err := r.catchUp(ctx); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ended:
			revalidate(r.path)
			return r.catchUp(ctx)
		case <-poll:
			revalidate(r.path)
		case <-changed:
		}
	}
}

// catchUp looks for newer files first, so that it leaves a file only after reading
// it in its final state.
func (r *logReader) catchUp(ctx context.Context) error {
	newer, err := r.segments[0].openNewer(ctx, r.path)
	if err != nil {
		return err
	}
	r.segments = append(r.segments, newer...)
	return r.drain(ctx, true)
}

var errLimitReached = errors.New("the byte limit is reached")

// printer turns entries back into a container's output.
type printer struct {
	w         io.Writer
	opts      provider.LogOptions
	bytesLeft int64
	pending   []byte
	// midLine and tooOld describe each stream's current line.
	midLine, tooOld [2]bool
}

func (p *printer) add(r logEntry) {
	if p.opts.Stream != "" && p.opts.Stream != streams()[r.stream] {
		return
	}
	startsLine := !p.midLine[r.stream]
	p.midLine[r.stream] = r.partial
	if startsLine {
		p.tooOld[r.stream] = r.time.Before(p.opts.Since)
	}
	if p.tooOld[r.stream] {
		return
	}
	if startsLine && p.opts.Timestamps {
		p.pending = append(r.time.AppendFormat(p.pending, timeLayout), ' ')
	}
	p.pending = append(p.pending, r.text...)
	if !r.partial {
		p.pending = append(p.pending, '\n')
	}
}

func (p *printer) flush() error {
	if len(p.pending) == 0 {
		return nil
	}
	n, err := p.w.Write(p.pending[:min(int64(len(p.pending)), p.bytesLeft)])
	p.pending = p.pending[:0]
	p.bytesLeft -= int64(n)
	if err == nil && p.bytesLeft == 0 {
		return errLimitReached
	}
	return err
}

// maxInterleaved bounds the search for the first part of a long line through
// entries of the other stream. Without it, the only line on stderr would send
// the search through the whole log.
const maxInterleaved = 1 << 20

// findTail returns, for each stream, the position from which its entries belong
// to the last lines of the log. Positions count through all segments.
func findTail(ctx context.Context, segments []*segment, lines int64, only provider.LogStream) ([2]int64, error) {
	var base int64
	for _, s := range segments {
		base += s.end
	}
	t := tailFinder{linesLeft: lines, only: only, start: [2]int64{base, base}}
	block := make([]byte, blockSize)
	for _, s := range slices.Backward(segments) {
		base -= s.end
		for end := s.end; end > 0 && !t.done(base+end); {
			if err := ctx.Err(); err != nil {
				return t.start, err
			}
			start := max(0, end-blockSize)
			data := block[:end-start]
			if _, err := s.file.ReadAt(data, start); err != nil {
				return t.start, err
			}
			end = start + int64(t.scan(data, base+start, start == 0))
		}
	}
	return t.start, nil
}

// tailFinder counts lines backwards.
type tailFinder struct {
	linesLeft int64
	only      provider.LogStream
	start     [2]int64
	seen      [2]bool
	// open says that the stream's earliest line so far may have earlier parts.
	open [2]bool
}

func (t *tailFinder) done(position int64) bool {
	for i, open := range t.open {
		if open && t.start[i]-position < maxInterleaved {
			return false
		}
	}
	return t.linesLeft <= 0
}

// scan visits the entries of data, last first, and returns how much at its start
// is left for the next block.
func (t *tailFinder) scan(data []byte, position int64, startsFile bool) int {
	end := len(data)
	for end > 0 {
		start := bytes.LastIndexByte(data[:end-1], '\n') + 1
		if start == 0 && !startsFile {
			break
		}
		if r, ok := parseEntry(data[start : end-1]); ok {
			t.visit(r, position+int64(start))
		}
		end = start
	}
	if end == len(data) {
		return 0 // too long to be an entry
	}
	return end
}

func (t *tailFinder) visit(r logEntry, position int64) {
	if t.only != "" && t.only != streams()[r.stream] {
		return
	}
	if endsLine := !r.partial || !t.seen[r.stream]; endsLine {
		t.open[r.stream] = t.linesLeft > 0
		t.linesLeft--
	}
	t.seen[r.stream] = true
	if t.open[r.stream] {
		t.start[r.stream] = position
	}
}

// scanWindow is the length below which a linear read replaces the binary search.
const scanWindow = 1 << 20

// skipOlder advances from towards the first entry at or after since, and never past it. Its binary
// search assumes that entries are in time order, as they are unless the clock was set back.
func skipOlder(segments []*segment, from int64, since time.Time, block []byte) (int64, error) {
	var to int64
	for _, s := range segments {
		to += s.end
	}
	for to-from > scanWindow {
		middle := from + (to-from)/2
		position, at, err := entryAfter(segments, middle, block)
		if err != nil {
			return 0, err
		}
		if position >= 0 && at.Before(since) {
			from = position
		} else {
			to = middle
		}
	}
	return from, nil
}

// entryAfter finds an entry that starts within a block of position, or returns -1.
func entryAfter(segments []*segment, position int64, block []byte) (int64, time.Time, error) {
	offset := position
	for _, s := range segments {
		if offset >= s.end {
			offset -= s.end
			continue
		}
		data := block[:min(blockSize, s.end-offset)]
		if _, err := s.file.ReadAt(data, offset); err != nil {
			return 0, time.Time{}, err
		}
		// What precedes the first newline may be the middle of an entry.
		whole := offset == 0
		for line := range bytes.Lines(data) {
			if r, ok := parseEntry(line); ok && whole {
				return position, r.time, nil
			}
			position, whole = position+int64(len(line)), true
		}
		if offset+int64(len(data)) < s.end {
			break
		}
		offset = 0
	}
	return -1, time.Time{}, nil
}
