package local

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/vkubelet/vkubelet/provider"
)

// plainProgressPeriod is the time between the lines of one stage, where there is no terminal.
const plainProgressPeriod = 5 * time.Second

const eraseLine = "\r\x1b[K"

// progressLine shows an import on one line of a terminal, or else in a line now and then.
type progressLine struct {
	w       io.Writer
	archive string
	// archiveBytes is zero for a pipe.
	archiveBytes int64

	// drawn says that the terminal has a line to clear.
	drawn bool
	// subject and shownAt are those of the last plain line.
	subject string
	shownAt time.Time
}

func (p *progressLine) show(progress provider.ImportProgress) {
	subject, total := "Reading "+p.archive, p.archiveBytes
	if progress.Stage != provider.ImportReading {
		subject, total = fmt.Sprint(progress.Stage, " ", progress.Image), progress.TotalBytes
	}
	subject = printable(subject)
	amount := ": " + humanBytes(progress.Bytes)
	if total > 0 {
		amount += fmt.Sprintf(" of %s (%d%%)", humanBytes(total), min(100, 100*progress.Bytes/total))
	}

	if width, isTerminal := terminalWidth(p.w); isTerminal {
		// A line that wraps cannot be drawn over, so the subject gives way.
		room := max(0, width-1-len(amount))
		fmt.Fprintf(p.w, "%s%.*s%.*s", eraseLine, room, subject, width-1, amount)
		p.drawn = true
	} else if subject != p.subject || time.Since(p.shownAt) >= plainProgressPeriod {
		fmt.Fprintln(p.w, subject+amount)
		p.subject = subject
		p.shownAt = time.Now()
	}
}

// clear leaves the terminal's line empty, for the outcome.
func (p *progressLine) clear() {
	if p.drawn {
		fmt.Fprint(p.w, eraseLine)
	}
}

func terminalWidth(w io.Writer) (width int, isTerminal bool) {
	file, ok := w.(*os.File)
	if !ok {
		return 0, false
	}
	width, _, err := term.GetSize(int(file.Fd()))
	return cmp.Or(width, 80), err == nil // a serial console has no size
}
