//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// subfolders returns paths, and leaves out links.
func subfolders(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var paths []string
	for _, entry := range entries {
		if entry.IsDir() {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, err
}

func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	return strings.TrimSpace(string(data)), err
}

func writeText(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	if err := errors.Join(err, file.Close()); err != nil {
		return fmt.Errorf("setting %q: %w", text, err)
	}
	return nil
}

// readNumber reads a file's first word. It knows the three ways to spell unlimited.
func readNumber(path string) (int64, error) {
	text, err := readText(path)
	if err != nil {
		return 0, err
	}
	word, _, _ := strings.Cut(text, " ")
	if word == "max" || word == "-1" {
		return unlimited, nil
	}
	number, err := strconv.ParseInt(word, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("reading %s: %w", path, err)
	}
	if number >= wholePages(unlimited-1) {
		return unlimited, nil
	}
	return number, nil
}

// readKeys reads the named values from a file of "key value" lines.
func readKeys(path string, keys ...string) ([]uint64, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	text = "\n" + text
	values := make([]uint64, len(keys))
	for i, key := range keys {
		_, rest, _ := strings.Cut(text, "\n"+key+" ")
		word, _, _ := strings.Cut(rest, "\n")
		if values[i], err = strconv.ParseUint(word, 10, 64); err != nil {
			return nil, fmt.Errorf("reading %s in %s: %w", key, path, err)
		}
	}
	return values, nil
}

// wholePages rounds a memory limit as the kernel does.
func wholePages(bytes int64) int64 {
	if bytes == unlimited {
		return bytes
	}
	return bytes - bytes%int64(os.Getpagesize())
}
