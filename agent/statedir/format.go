package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	unformatted = 0
	// currentFormat covers everything in the directory, the providers' files included.
	currentFormat = 1
)

// migrations returns, for each older format, the step that turns it into the
// next. A step that was interrupted is run again.
func migrations() map[int]func(path string) error {
	return map[int]func(path string) error{}
}

// Migrate brings the directory to the current format.
func (d *Dir) Migrate() error {
	for d.format < currentFormat {
		if err := migrations()[d.format](d.path); err != nil {
			return fmt.Errorf("state directory %s: migrating from format %d: %w", d.path, d.format, err)
		}
		if err := d.writeFormat(d.format + 1); err != nil {
			return err
		}
	}
	return nil
}

func readFormat(path string) (int, error) {
	data, err := os.ReadFile(filepath.Join(path, formatFile))
	if errors.Is(err, fs.ErrNotExist) {
		name, err := firstContent(path)
		if err == nil && name != "" {
			err = fmt.Errorf("it holds %q but no %q file, so it is damaged or not vkubelet's; nothing was changed: %w",
				name, formatFile, provider.Fix("set VKUBELET_STATE_DIR to an empty folder"))
		}
		return unformatted, err
	}
	if err != nil {
		return 0, err
	}
	format, err := strconv.Atoi(strings.TrimSpace(string(data)))
	if err != nil || format <= unformatted {
		return 0, damaged(formatFile, "holds no version number")
	}
	if format > currentFormat {
		return 0, fmt.Errorf("its format is %d, newer than the format %d that this vkubelet reads; nothing was changed: %w",
			format, currentFormat, provider.Fix("run the newer release again"))
	}
	return format, nil
}

func (d *Dir) writeFormat(format int) error {
	d.format = format
	return d.write(formatFile, fmt.Appendln(nil, format))
}

// firstContent names an entry that a directory would not hold before its first
// agent has opened it to the end, if there is one.
func firstContent(path string) (string, error) {
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		switch name := entry.Name(); {
		case name == "keeper", name == "lost+found", name == lockFile, name == formatFile:
		case strings.HasPrefix(name, "."+formatFile), strings.HasPrefix(name, "."+identityFile): // interrupted writes
		default:
			return name, nil
		}
	}
	return "", err
}

func damaged(file, how string) error {
	return fmt.Errorf("it is damaged: its %q file %s; nothing was changed: %w", file, how,
		provider.Fix("restore that file, or end its pods and move the folder away"))
}
