package crilog

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/provider"
)

// writeLongLog writes a line a second, the first at the epoch.
func writeLongLog(t testing.TB, lines, width int) string {
	path := filepath.Join(t.TempDir(), "0.log")
	log := make([]byte, 0, lines*(width+entryOverhead*(1+width/maxText)))
	text := bytes.Repeat([]byte(" "), width)
	for i := range lines {
		stamp := time.Unix(int64(i), 0).UTC().AppendFormat(nil, timeLayout)
		copy(text, fmt.Sprint(i))
		line := text
		for ; len(line) > maxText; line = line[maxText:] {
			log = appendEntry(log, stamp, provider.Stdout, true, line[:maxText])
		}
		log = appendEntry(log, stamp, provider.Stdout, false, line)
	}
	if err := os.WriteFile(path, log, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// bytesRead is the kernel's count for this process.
func bytesRead(t *testing.T) (n int64) {
	counts, err := os.ReadFile("/proc/self/io")
	if err != nil {
		t.Skipf("the kernel does not count reads: %v", err)
	}
	_, err = fmt.Sscanf(string(counts), "rchar: %d", &n)
	must(t, err)
	return n
}

func TestPartOfALogIsReadWithoutTheRest(t *testing.T) {
	const size = 16 << 20
	for _, width := range []int{1000, 100_000} {
		lines := size / width
		path := writeLongLog(t, lines, width)
		lastTwo := fmt.Sprintf("%-*d\n%-*d\n", width, lines-2, width, lines-1)
		for _, c := range []struct {
			opts provider.LogOptions
			want string
		}{
			{provider.LogOptions{TailLines: new(int64(2))}, lastTwo},
			{provider.LogOptions{Since: time.Unix(int64(lines-2), 0)}, lastTwo},
			{provider.LogOptions{Since: time.Unix(100, 0), LimitBytes: 4}, "100 "},
			{provider.LogOptions{LimitBytes: 2}, "0 "},
		} {
			before := bytesRead(t)
			expect(t, path, c.opts, c.want)
			if read := bytesRead(t) - before; read > 2<<20 {
				t.Errorf("lines of %d with %+v: read %d bytes", width, c.opts, read)
			}
		}
	}
}

func TestSinceFindsEveryLineAcrossFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, path := newLog(t, Limits{MaxSize: 300 << 10})
		start := time.Now()
		var lines []string
		for i := range 40 {
			// A line's own text may look like a record.
			lines = append(lines, fmt.Sprintln(i, strings.Repeat("1999-01-01T00:00:00Z stdout F x ", i*150)))
			say(t, w, lines[i])
			time.Sleep(time.Second)
		}
		for i := 0; i <= len(lines); i += 4 {
			expect(t, path, provider.LogOptions{Since: start.Add(time.Duration(i) * time.Second)}, strings.Join(lines[i:], ""))
		}
	})
}

func TestFloodStaysWithinTheLimits(t *testing.T) {
	limits := Limits{MaxSize: 100 << 10, MaxFiles: 3}
	w, path := newLog(t, limits)
	for range 5 {
		say(t, w, strings.Repeat("\n", 32<<10)) // over 1 MiB as records
		if size, err := Size(path); err != nil || size > limits.MaxSize*int64(limits.MaxFiles) {
			t.Fatalf("the log has %d bytes: %v", size, err)
		}
	}
}

func TestMoreFollowersThanTheKernelHasWatchers(t *testing.T) {
	var followers Followers
	var group errgroup.Group
	ctx, cancel := context.WithCancel(t.Context())
	var writers [2]*Writer
	var paths [2]string
	for i := range writers {
		writers[i], paths[i] = newLog(t, Limits{})
		say(t, writers[i], "0\n")
	}
	var outputs []*bufio.Reader
	for i := range 200 {
		from, to := io.Pipe()
		context.AfterFunc(ctx, func() { _ = from.Close() })
		outputs = append(outputs, bufio.NewReader(from))
		group.Go(func() error {
			return to.CloseWithError(followers.Read(ctx, paths[i%2], provider.LogOptions{Follow: true}, nil, to))
		})
	}
	for round := range 3 {
		// One more stalls in each round, which must not matter to the rest.
		for _, output := range outputs[round:] {
			if line, err := output.ReadString('\n'); line != fmt.Sprintln(round) {
				t.Fatalf("round %d: got %q, %v", round, line, err)
			}
		}
		for _, w := range writers {
			say(t, w, fmt.Sprintln(round+1))
		}
	}
	cancel()
	must(t, group.Wait())
	if followers.watcher != nil || len(followers.byDir) > 0 {
		t.Error("the watch outlived its followers")
	}
}

func BenchmarkReadPart(b *testing.B) {
	const lines = 1 << 20
	path := writeLongLog(b, lines, 87)
	for name, opts := range map[string]provider.LogOptions{
		"tail": {TailLines: new(int64(10))}, "since": {Since: time.Unix(lines-10, 0)}, "limit": {LimitBytes: 1000},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := Read(b.Context(), path, opts, nil, io.Discard); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func BenchmarkFlood(b *testing.B) {
	for _, width := range []int{2, 128, 32 << 10} {
		b.Run(fmt.Sprint(width), func(b *testing.B) {
			w, err := OpenWriter(filepath.Join(b.TempDir(), "0.log"), Limits{MaxSize: 10 << 20, MaxFiles: 5})
			if err != nil {
				b.Fatal(err)
			}
			defer func() { _ = w.Close() }()
			chunk := bytes.Repeat([]byte(strings.Repeat("y", width-1)+"\n"), 32<<10/width)
			b.SetBytes(int64(len(chunk)))
			b.ReportAllocs()
			for b.Loop() {
				if err := w.Write(provider.Stdout, chunk); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// FuzzWriteThenRead takes output in chunks of any size, through rotations.
func FuzzWriteThenRead(f *testing.F) {
	f.Add([]byte("one\n\ntwo\r\nrest"), uint16(1), uint16(3), uint8(2))
	f.Add([]byte("0123456789abcdef"), uint16(2048), uint16(maxText), uint8(1))
	f.Add([]byte("\n"), uint16(4000), uint16(5000), uint8(200))
	f.Fuzz(func(t *testing.T, piece []byte, times, chunk uint16, tail uint8) {
		output := strings.Repeat(string(piece), min(int(times), (128<<10)/(len(piece)+1)))
		w, path := newLog(t, Limits{MaxSize: 40 << 10})
		for rest := output; rest != ""; {
			n := min(len(rest), max(int(chunk), 1, len(output)/100))
			say(t, w, rest[:n])
			rest = rest[n:]
		}
		must(t, w.Close())
		expect(t, path, provider.LogOptions{}, output)
		lines := strings.SplitAfter(output, "\n")
		if lines[len(lines)-1] == "" {
			lines = lines[:len(lines)-1]
		}
		expect(t, path, provider.LogOptions{TailLines: new(int64(tail))}, strings.Join(lines[max(0, len(lines)-int(tail)):], ""))
	})
}
