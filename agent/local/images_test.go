package local

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/vkubelet/vkubelet/provider"
)

func TestImages(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.WriteFile("good.tar", make([]byte, 1<<20), 0o600))
	must(t, os.WriteFile("bad.tar", []byte(strings.Repeat("x", 8<<20)), 0o600))
	must(t, os.Mkdir("layout", 0o700))
	const imported = "Imported web:1 (abc, 1.0MiB)\n"
	startAgent(t, backend{imports: func(_ context.Context, archive io.Reader, opts provider.ImportOptions) ([]provider.Image, error) {
		first := make([]byte, 1)
		if _, err := io.ReadFull(archive, first); err != nil || first[0] != 0 {
			return nil, errors.New("not an archive")
		}
		opts.Progress(provider.ImportProgress{Stage: provider.ImportReading, Bytes: 1 << 19})
		opts.Progress(provider.ImportProgress{Stage: provider.ImportReading, Bytes: 1 << 20})
		rest, err := io.Copy(io.Discard, archive)
		opts.Progress(provider.ImportProgress{Stage: provider.ImportUnpacking, Image: "web:1", Bytes: 1, TotalBytes: 4})
		return []provider.Image{{ID: "sha256:abc", RepoTags: []string{opts.Name + "web:1"}, SizeBytes: rest + 1}}, err
	}}, nil).expect(map[string]outcome{
		"images": {0, "" +
			"NAME                       ID             SIZE     SOURCE     PODS\n" +
			"example.com/web:1          0123456789ab   1.5MiB   imported   1\n" +
			"example.com/web:2          0123456789ab   1.5MiB   imported   1\n" +
			"example.com/db@sha256:aa   fedcba987654   12B      pulled     0\n", ""},
		"images -o name":                         {0, "example.com/web:1\nexample.com/web:2\nexample.com/db@sha256:aa\n", ""},
		"images imprt x":                         {2, "", `unknown command "imprt"`},
		"images remove absent example.com/web:1": {1, "Untagged example.com/web:1\nRemoved 0123456789ab, which freed 2.0KiB\n", "no such image"},
		"images import good.tar":                 {0, imported, "Reading good.tar: 512.0KiB of 1.0MiB (50%)\nUnpacking web:1: 1B of 4B (25%)\n"},
		"images import good.tar -q --name a/":    {0, "Imported a/web:1 (abc, 1.0MiB)\n", ""},
		"images import bad.tar good.tar":         {1, imported, "cannot import bad.tar: not an archive"},
		"images import absent.tar":               {1, "", "absent.tar: no such file"},
		"images import layout":                   {1, "", "it is a folder"},
		"images import a b --name c":             {2, "", "one archive at a time"},
	})
}

func TestInterruptAbandonsAnImportWhoseInputStalls(t *testing.T) {
	abandoned := make(chan error, 1)
	a := startAgent(t, backend{imports: func(_ context.Context, archive io.Reader, _ provider.ImportOptions) ([]provider.Image, error) {
		_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
		_, err := io.Copy(io.Discard, archive)
		abandoned <- err
		return nil, err
	}}, nil)
	stdin, _ := pipe(t)
	if got := a.run("images import -", stdin); got.code != 143 || got.stderr != "vk: abandoned the import of standard input\n" {
		t.Errorf("it ended with %#v", got)
	}
	if <-abandoned == nil {
		t.Error("the store took the archive for complete")
	}
}

func TestProgressKeepsToOneLineOfATerminal(t *testing.T) {
	master, terminal, err := pty.Open()
	must(t, err)
	defer master.Close()
	must(t, pty.Setsize(master, &pty.Winsize{Rows: 5, Cols: 21}))
	progress := &progressLine{w: terminal, archive: "a-very-long-name.tar"}
	progress.show(provider.ImportProgress{Stage: provider.ImportReading, Bytes: 7})
	progress.show(provider.ImportProgress{Stage: provider.ImportUnpacking, Image: "a", Bytes: 8})
	progress.clear()
	must(t, terminal.Close())
	shown, _ := io.ReadAll(master) // it ends with EIO on Linux
	if want := eraseLine + "Reading a-very-l: 7B" + eraseLine + "Unpacking a: 8B" + eraseLine; string(shown) != want {
		t.Errorf("got %q, want %q", shown, want)
	}
}
