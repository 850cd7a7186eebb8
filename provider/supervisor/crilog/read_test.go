package crilog

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/provider"
)

func TestOptions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, path := newLog(t, Limits{MaxSize: 1})
		long := strings.Repeat("x", maxText+1)
		say(t, w, "old\n")
		time.Sleep(time.Second)
		since := time.Now()
		say(t, w, long)
		must(t, w.Write(provider.Stderr, []byte("oops\n")))
		time.Sleep(time.Second)
		say(t, w, "y\nend")
		must(t, w.Close())

		// The line on stderr came between the two parts of the long one.
		mixed := long[:maxText] + "oops\nxy\n"
		expect(t, path, provider.LogOptions{}, "old\n"+mixed+"end")
		expect(t, path, provider.LogOptions{Since: since}, mixed+"end")
		expect(t, path, provider.LogOptions{Since: time.Now()}, "end")
		expect(t, path, provider.LogOptions{LimitBytes: 6, Follow: true}, "old\nxx")
		expect(t, path, provider.LogOptions{Stream: provider.Stderr, TailLines: new(int64(1))}, "oops\n")
		expect(t, path, provider.LogOptions{Stream: provider.Stdout, Since: since, Timestamps: true},
			"2000-01-01T00:00:01.000000000Z "+long+"y\n2000-01-01T00:00:02.000000000Z end")
		for lines, want := range []string{"", "end", long + "y\nend", mixed + "end", "old\n" + mixed + "end", "old\n" + mixed + "end"} {
			expect(t, path, provider.LogOptions{TailLines: new(int64(lines))}, want)
		}
	})
}

func TestAnyChunkingReadsBackTheSame(t *testing.T) {
	for seed := range uint64(15) {
		random := rand.New(rand.NewPCG(seed, 0))
		lines := make([]string, 40)
		for i := range lines {
			size := []int{0, random.IntN(80), maxText - 1 + random.IntN(3), random.IntN(5 * maxText)}[random.IntN(4)]
			lines[i] = strings.Repeat(string(rune('A'+i)), size) + "\n"
		}
		all := strings.Join(lines, "")
		w, path := newLog(t, Limits{MaxSize: random.Int64N(4 * blockSize)})
		for rest := all; rest != ""; {
			n := min(len(rest), 1+random.IntN(2*maxText))
			say(t, w, rest[:n])
			rest = rest[n:]
		}
		expect(t, path, provider.LogOptions{}, all)
		n := random.IntN(len(lines))
		expect(t, path, provider.LogOptions{TailLines: new(int64(n))}, strings.Join(lines[len(lines)-n:], ""))
	}
}

// The hole is too large to read through, so the test ends only if tail stays near the end.
func TestTailReadsFromTheEnd(t *testing.T) {
	w, path := newLog(t, Limits{})
	must(t, w.file.Truncate(1<<40))
	say(t, w, "lost in the hole\none\ntwo\n")
	must(t, w.Write(provider.Stderr, []byte("three\n")))
	expect(t, path, provider.LogOptions{TailLines: new(int64(2))}, "two\nthree\n")
}

// consecutive checks that text holds whole numbers in a row, and returns how many.
func consecutive(text string) (int, error) {
	var first, count int
	for line := range strings.Lines(text) {
		if count == 0 {
			_, _ = fmt.Sscan(line, &first)
		}
		if line != fmt.Sprintln(first+count) {
			return 0, fmt.Errorf("got %q, want %d", line, first+count)
		}
		count++
	}
	return count, nil
}

func TestRotationUnderReaders(t *testing.T) {
	const lines = 3000
	for name, maxFiles := range map[string]int{"all kept": 0, "pruned": 3, "fewest files": 1} {
		t.Run(name, func(t *testing.T) {
			w, path := newLog(t, Limits{MaxSize: 1000, MaxFiles: maxFiles})
			ended := make(chan struct{})
			var readers errgroup.Group
			read := func(opts provider.LogOptions) (int, error) {
				var out strings.Builder
				if err := Read(t.Context(), path, opts, ended, &out); err != nil {
					return 0, err
				}
				return consecutive(out.String())
			}
			if maxFiles == 0 {
				readers.Go(func() error {
					count, err := read(provider.LogOptions{Follow: true})
					if err == nil && count != lines {
						err = fmt.Errorf("followed %d lines, want %d", count, lines)
					}
					return err
				})
			}
			for _, tail := range []*int64{nil, new(int64(50))} {
				readers.Go(func() error {
					for {
						if _, err := read(provider.LogOptions{TailLines: tail}); err != nil {
							return err
						}
						select {
						case <-ended:
							return nil
						default:
						}
					}
				})
			}
			for i := range lines {
				say(t, w, fmt.Sprintln(i))
			}
			must(t, w.Close())
			close(ended)
			must(t, readers.Wait())
		})
	}
}

func TestFollowDeliversEachLineAsItComes(t *testing.T) {
	w, path := newLog(t, Limits{MaxSize: 100, MaxFiles: 2})
	say(t, w, "skipped\nfirst\n")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	from, to := io.Pipe()
	go func() {
		to.CloseWithError(Read(ctx, path, provider.LogOptions{Follow: true, TailLines: new(int64(1))}, nil, to))
	}()
	out := bufio.NewReader(from)
	for i, want := 0, "first\n"; i < 20; i++ {
		if got, err := out.ReadString('\n'); got != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
		want = fmt.Sprintln(i)
		say(t, w, want)
	}
	cancel()
	if _, err := io.ReadAll(out); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the cancellation", err)
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte("2026-01-02T15:04:05.1Z stdout P a\n2026-01-02T15:04:05+01:00 stdout F b c\n"), uint8(1))
	f.Add([]byte("junk\n\n2026-01-02T15:04:05Z stderr F \n2026-01-02T15:04:05Z stdout F torn"), uint8(9))
	path := filepath.Join(f.TempDir(), "0.log")
	f.Fuzz(func(t *testing.T, content []byte, tail uint8) {
		if r, ok := parseEntry(content); ok {
			line := appendEntry(nil, r.time.AppendFormat(nil, timeLayout), streams()[r.stream], r.partial, r.text)
			if !strings.HasSuffix(string(content), string(line[strings.IndexByte(string(line), ' '):len(line)-1])) {
				t.Errorf("%q was parsed as %q", content, line)
			}
		}
		must(t, os.WriteFile(path, content, 0o600))
		var all, last strings.Builder
		must(t, Read(t.Context(), path, provider.LogOptions{Stream: provider.Stdout}, nil, &all))
		must(t, Read(t.Context(), path, provider.LogOptions{Stream: provider.Stdout, TailLines: new(int64(tail))}, nil, &last))
		if !strings.HasSuffix(all.String(), last.String()) || strings.Count(last.String(), "\n") > int(tail) {
			t.Errorf("the last %d lines of %q were %q", tail, &all, &last)
		}
	})
}

// The log is written by a name in another folder, so that no watch tells of it, as when another host writes.
func TestFollowWithoutNotifications(t *testing.T) {
	w, written := newLog(t, Limits{})
	say(t, w, "one\n")
	followed := filepath.Join(t.TempDir(), "0.log")
	must(t, os.Link(written, followed))
	out, in := io.Pipe()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	ended := make(chan struct{})
	go func() { in.CloseWithError(ReadShared(ctx, followed, provider.LogOptions{Follow: true}, ended, in)) }()
	lines := bufio.NewReader(out)
	// The second line may be found by the look that precedes the first wait.
	for _, next := range []string{"two\n", "three\n", "four\n"} {
		_, err := lines.ReadString('\n')
		must(t, err)
		say(t, w, next)
	}
	close(ended)
	if rest, err := io.ReadAll(lines); err != nil || string(rest) != "four\n" {
		t.Errorf("the log ended with %q, %v", rest, err)
	}
}
