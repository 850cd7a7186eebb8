package envfile

import (
	"errors"
	"fmt"
	"strings"
)

const blanks = " \t"

// content is a file's variables, up to its first mistake. The kubelet too stops at the key that it is
// looking for, so the first value of a key counts, and a later mistake does no harm.
type content struct {
	values  map[string]string
	mistake error
}

func (c *content) lookup(key string) (value string, present bool, err error) {
	if value, present = c.values[key]; present {
		return value, true, nil
	}
	return "", false, c.mistake
}

// parse reads both of the kubelet's syntaxes. From 1.35 a value is in single quotes, where it is literal and
// may span lines. In 1.34 it is the rest of the line, without blanks around it, and a final backslash continues it.
func parse(text string) *content {
	c := &content{values: map[string]string{}}
	if strings.HasPrefix(text, "\xff\xfe") || strings.HasPrefix(text, "\xfe\xff") {
		c.mistake = errors.New("it is in UTF-16: save it as UTF-8")
		return c
	}
	s := scanner{rest: strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")}
	for s.rest != "" {
		line := strings.TrimLeft(s.nextLine(), blanks)
		if isEmpty(line) {
			continue
		}
		first := s.line
		key, value, err := s.assignment(line)
		if err != nil {
			c.mistake = fmt.Errorf("invalid environment variable format at line %d: %w", first, err)
			break
		}
		if _, repeated := c.values[key]; !repeated {
			c.values[key] = value
		}
	}
	return c
}

// isEmpty takes a line that has no blanks in front.
func isEmpty(line string) bool { return line == "" || line[0] == '#' }

// isComment reports whether the end of a line is blank, or a comment that is set off by a blank.
func isComment(end string) bool {
	trimmed := strings.TrimLeft(end, blanks)
	return trimmed == "" || trimmed[0] == '#' && trimmed != end
}

type scanner struct {
	rest string
	// line is the number of the last one that was taken.
	line int
}

func (s *scanner) nextLine() (line string) {
	line, s.rest, _ = strings.Cut(s.rest, "\n")
	s.line++
	// A shell's $(...) takes the last line feed of a file, and leaves the carriage return.
	return strings.TrimSuffix(line, "\r")
}

// assignment reads the one that begins with the line.
func (s *scanner) assignment(line string) (key, value string, err error) {
	key, value, paired := strings.Cut(line, "=")
	key = strings.TrimRight(key, blanks)
	switch {
	case !paired:
		return "", "", errors.New("it has no equals sign")
	case key == "":
		return "", "", errors.New("it has no name")
	case isComment(value):
		return key, "", nil
	}
	if quoted, ok := strings.CutPrefix(strings.TrimLeft(value, blanks), "'"); ok {
		value, err = s.quotedValue(quoted)
	} else {
		value, err = s.plainValue(value)
	}
	return key, value, err
}

func (s *scanner) quotedValue(line string) (string, error) {
	var lines []string
	for {
		inside, after, closed := strings.Cut(line, "'")
		lines = append(lines, inside)
		switch {
		case closed && isComment(after):
			return strings.Join(lines, "\n"), nil
		case closed:
			return "", errors.New("something follows the closing quote")
		case s.rest == "":
			return "", errors.New("its quote is never closed")
		}
		line = s.nextLine()
	}
}

func (s *scanner) plainValue(line string) (string, error) {
	var parts []string
	for {
		part, continued := strings.CutSuffix(strings.Trim(line, blanks), `\`)
		parts = append(parts, strings.TrimRight(part, blanks))
		if !continued {
			return strings.Trim(strings.Join(parts, " "), blanks), nil
		}
		if line = strings.TrimLeft(s.nextLine(), blanks); isEmpty(line) {
			return "", errors.New("nothing continues it after its backslash")
		}
	}
}
