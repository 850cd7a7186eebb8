package crilog

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

func TestSharedLogWaitsForALatePageAndKeepsTheContainersNULs(t *testing.T) {
	t.Parallel()
	var want, entries []byte
	for i := range 400 {
		text := fmt.Sprint("line ", i)
		if i == 399 {
			text = strings.Repeat("\x00", 2*pageSize)
		}
		want = append(append(want, text...), '\n')
		entries = appendEntry(entries, stampNow(), provider.Stdout, false, []byte(text))
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "0.log"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	write := func(from, to int) {
		if _, err := file.WriteAt(entries[from:to], int64(from)); err != nil {
			t.Error(err)
		}
	}
	write(0, pageSize+100)
	write(2*pageSize, len(entries))
	ended := make(chan struct{})
	time.AfterFunc(holePeriod, func() {
		defer close(ended)
		write(pageSize+100, 2*pageSize)
	})
	var got bytes.Buffer
	err = ReadShared(t.Context(), file.Name(), provider.LogOptions{Follow: true}, ended, &got)
	<-ended
	if err != nil || !bytes.Equal(got.Bytes(), want) {
		t.Errorf("got %d of %d lines: %v", bytes.Count(got.Bytes(), []byte("\n")), 400, err)
	}

	if file.Chown(61002, -1) == nil && ReadShared(t.Context(), file.Name(), provider.LogOptions{}, nil, &got) == nil {
		t.Error("another user's log was read")
	}
}
