package crilog

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"

	"github.com/vkubelet/vkubelet/provider"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newLog(t *testing.T, limits Limits) (*Writer, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "app", "0.log")
	w, err := OpenWriter(path, limits)
	must(t, err)
	t.Cleanup(func() { must(t, w.Close()) })
	return w, path
}

func say(t *testing.T, w *Writer, text string) {
	t.Helper()
	must(t, w.Write(provider.Stdout, []byte(text)))
}

func expect(t *testing.T, path string, opts provider.LogOptions, want string) {
	t.Helper()
	var got strings.Builder
	must(t, Read(t.Context(), path, opts, nil, &got))
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Errorf("with %+v: %s", opts, diff)
	}
}

func TestFileFormat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, path := newLog(t, Limits{})
		long := strings.Repeat("x", maxText)
		say(t, w, "one\n\ntw")
		must(t, w.Write(provider.Stderr, []byte(long+"y\r\n")))
		say(t, w, "o\nprompt")
		must(t, w.Close())
		var want strings.Builder
		for _, record := range []string{"stdout F one", "stdout F ", "stderr P " + long, "stderr F y\r", "stdout F two", "stdout P prompt"} {
			want.WriteString("2000-01-01T00:00:00.000000000Z " + record + "\n")
		}
		got, err := os.ReadFile(path)
		must(t, err)
		if diff := cmp.Diff(want.String(), string(got)); diff != "" {
			t.Error(diff)
		}
		if err := w.Write(provider.Stdout, []byte("late\n")); !errors.Is(err, os.ErrClosed) {
			t.Errorf("a write after Close gave %v", err)
		}
	})
}

// The bubble's clock stands still, so every rotation falls in the same instant.
func TestRotationKeepsTheNewestFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fileSize := int64(2 * (entryOverhead + 2))
		w, path := newLog(t, Limits{MaxSize: fileSize, MaxFiles: 3})
		neighbour := path + ".bak"
		must(t, os.WriteFile(neighbour, []byte("not ours"), 0o600))
		for i := range 30 {
			say(t, w, fmt.Sprintf("%02d\n", i))
		}
		expect(t, path, provider.LogOptions{}, "24\n25\n26\n27\n28\n29\n")
		if size, err := Size(path); err != nil || size != 3*fileSize {
			t.Errorf("Size = %d, %v; want %d", size, err, 3*fileSize)
		}

		must(t, errors.Join(Remove(path), Remove(path)))
		if left, _ := filepath.Glob(path + "*"); !cmp.Equal(left, []string{neighbour}) {
			t.Errorf("Remove left %v", left)
		}
		if err := Read(t.Context(), path, provider.LogOptions{}, nil, nil); !errors.Is(err, provider.ErrNotFound) {
			t.Errorf("reading a removed log gave %v", err)
		}
	})
}

func TestNextWriterCarriesOnAfterACrash(t *testing.T) {
	for name, crash := range map[string]func(w *Writer) error{
		"in a record": func(w *Writer) error {
			_, err := w.file.WriteString("2026-01-02T15:04:05Z stdout F tor")
			return err
		},
		"before the data was stored": func(w *Writer) error { return w.file.Truncate(3 * blockSize) },
		"in a rotation":              func(w *Writer) error { return os.Rename(w.path, nextRotation(w.path, nil)) },
	} {
		t.Run(name, func(t *testing.T) {
			w, path := newLog(t, Limits{})
			say(t, w, "before\n")
			must(t, crash(w))
			expect(t, path, provider.LogOptions{TailLines: new(int64(1))}, "before\n")
			next, err := OpenWriter(path, Limits{})
			must(t, err)
			say(t, next, "after\n")
			must(t, next.Close())
			expect(t, path, provider.LogOptions{}, "before\nafter\n")
		})
	}
}

// A file size limit cuts a write short just as a full disk does.
func TestShortWriteLeavesNoTornRecord(t *testing.T) {
	w, path := newLog(t, Limits{})
	var old syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &old))
	const limit = 1 << 20
	must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: limit, Max: old.Max}))
	line := strings.Repeat("x", 999) + "\n"
	err := w.Write(provider.Stdout, []byte(strings.Repeat(line, 2000)))
	must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &old))
	if !errors.Is(err, syscall.EFBIG) {
		t.Fatalf("got %v, want EFBIG", err)
	}
	say(t, w, "room again\n")
	expect(t, path, provider.LogOptions{}, strings.Repeat(line, limit/(entryOverhead+999))+"room again\n")
}
