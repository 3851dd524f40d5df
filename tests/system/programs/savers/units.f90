! Saves through a Fortran unit, which it replaces each time.
program units
    use iso_c_binding, only: c_int
    interface
        subroutine usleep(microseconds) bind(c)
            import c_int
            integer(c_int), value :: microseconds
        end subroutine
    end interface
    character(16) :: first
    integer :: step, line
    call get_command_argument(1, first)
    read (first, *) step
    do
        open (10, file="a.rst", status="replace")
        do line = 1, 4000
            write (10, "(I7.7)") step
            if (mod(line, 1000) == 0) call usleep(25000)
        end do
        close (10)
        call usleep(100000)
        step = step + 1
    end do
end program
