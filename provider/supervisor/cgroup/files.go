//go:build linux

package cgroup

import (
	"bytes"
	"errors"
	"strconv"

	"golang.org/x/sys/unix"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

// bufferSize holds the longest file of figures several times over.
const bufferSize = 16 << 10

// folder reads the files of one open folder into a shared buffer. A scrape reads thousands
// of them, and os.ReadFile would take three times the system calls, and leave garbage.
type folder struct {
	// fd is negative for a folder that does not exist, whose files are all empty.
	fd     int
	buffer []byte
}

func openFolder(dir string, buffer []byte) folder {
	fd, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		fd = -1
	}
	return folder{fd: fd, buffer: buffer}
}

func (f folder) close() {
	if f.fd >= 0 {
		_ = unix.Close(f.fd)
	}
}

// stream passes on a file piece by piece until more returns false, and reports whether it could be read.
func (f folder) stream(name string, more func(piece []byte) bool) bool {
	if f.fd < 0 {
		return false
	}
	fd, err := unix.Openat(f.fd, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	for {
		n, err := unix.Read(fd, f.buffer)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return false
		case n == 0 || !more(f.buffer[:n]):
			return true
		}
	}
}

// text is valid until the next read. The kernel gives a file of figures in one piece.
func (f folder) text(name string) (all text) {
	f.stream(name, func(piece []byte) bool {
		all = piece[:bytes.LastIndexByte(piece, '\n')+1]
		return false
	})
	return all
}

func (f folder) number(name string) provider.Figure { return figureOf(f.text(name)) }

// limit is zero for none, as in cAdvisor.
func (f folder) limit(name string) provider.Figure {
	content := f.text(name)
	if limit := figureOf(content); !bytes.HasPrefix(content, []byte("max")) && limit.Value < uint64(wholePages(unlimited-1)) {
		return limit
	}
	return provider.Measured(0)
}

func (f folder) countLines(name string) (count provider.Figure) {
	count.Known = f.stream(name, func(piece []byte) bool {
		count.Value += uint64(bytes.Count(piece, []byte{'\n'}))
		return true
	})
	return count
}

// pressure is nil if the kernel does not track it.
func (f folder) pressure(name string) (pressure *stats.PSIStats) {
	for line := range bytes.Lines(f.text(name)) {
		if pressure == nil {
			pressure = &stats.PSIStats{}
		}
		data := &pressure.Some
		if bytes.HasPrefix(line, []byte("full")) {
			data = &pressure.Full
		}
		average := func(key string) float64 {
			value, _ := strconv.ParseFloat(string(firstWord(text(line).after(key))), 64)
			return value
		}
		*data = stats.PSIData{Avg10: average("avg10="), Avg60: average("avg60="), Avg300: average("avg300="), Total: text(line).field("total=").Value}
	}
	return pressure
}

// text is a file's content, or one line of it.
type text []byte

// after returns what follows the first word that begins with prefix.
func (t text) after(prefix string) []byte {
	for rest := []byte(t); ; {
		i := bytes.Index(rest, []byte(prefix))
		if i < 0 {
			return nil
		}
		if at := len(t) - len(rest) + i; at == 0 || t[at-1] == '\n' || t[at-1] == ' ' {
			return rest[i+len(prefix):]
		}
		rest = rest[i+1:]
	}
}

// field returns the number after a key, which is given with the space or the sign that ends it.
func (t text) field(key string) provider.Figure { return figureOf(t.after(key)) }

func firstWord(content []byte) []byte {
	if end := bytes.IndexAny(content, " \n"); end >= 0 {
		return content[:end]
	}
	return content
}

// figureOf is unknown unless the content begins with a whole number.
func figureOf(content []byte) provider.Figure {
	word := firstWord(content)
	// An error would be allocated.
	if len(word) == 0 || word[0] < '0' || word[0] > '9' {
		return provider.Figure{}
	}
	value, err := strconv.ParseUint(string(word), 10, 64)
	if err != nil {
		return provider.Figure{}
	}
	return provider.Measured(value)
}

func times(f provider.Figure, factor uint64) provider.Figure {
	f.Value *= factor
	return f
}

func plus(a, b provider.Figure) provider.Figure {
	if !a.Known || !b.Known {
		return provider.Figure{}
	}
	return provider.Measured(a.Value + b.Value)
}
